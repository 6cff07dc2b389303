//! One program over many sets of operands. The tiles of all sets are shared out together, so that small
//! sets run side by side and the threads meet once.

use ebbtide_core::device::Operand;
use ebbtide_core::internal::Named;
use ebbtide_core::kernel::Map;

use super::Elementwise;
use super::machine::Machine;
use crate::operands::Operands;
use crate::work::{Arena, Crew, Needs, Routine};

pub(crate) struct Sets {
    map: Map,
    /// In all sets together.
    elements: usize,
    /// Simple steps for each element.
    steps: usize,
}

impl Sets {
    pub(crate) fn new(map: &Map, outputs: &[Operand]) -> Self {
        let firsts = outputs.iter().step_by(map.program().outputs().len());
        let elements = firsts.map(|output| output.layout.numel()).sum();
        Self { map: map.clone(), elements, steps: Elementwise::new(map, &outputs[0]).steps }
    }
}

impl Routine for Sets {
    fn needs(&self) -> Needs {
        Needs::for_steps(self.elements.saturating_mul(self.steps))
    }

    fn run(&self, operands: &Operands<'_>, _: Arena<'_>, crew: &mut Crew<'_>) {
        let sets = self.map.sets(operands.inputs(), operands.outputs());
        let sets: Vec<_> = sets
            .map(|(inputs, outputs)| Operands(Named { inputs, outputs, ..operands.0 }))
            .collect();
        let machines: Vec<_> = sets.iter().map(|set| Machine::new(&self.map, set, 0)).collect();
        let tiles = machines.iter().map(Machine::tiles).sum();
        let steps = self.elements.div_ceil(tiles) * self.steps;
        crew.split(tiles, steps, &|tiles, _| {
            let mut start = 0;
            for machine in &machines {
                let end = start + machine.tiles();
                let [from, to] = [tiles.start, tiles.end].map(|at| at.clamp(start, end) - start);
                if from < to {
                    machine.run(from..to);
                }
                start = end;
            }
        });
    }
}
