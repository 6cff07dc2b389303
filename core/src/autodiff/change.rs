//! One function of an update, and the launches that apply it to its sets of operands.

use std::collections::BTreeMap;

use parking_lot::MutexGuard;

use super::VarId;
use crate::device::Operand;
use crate::expr::Compiled;
use crate::kernel::{Kernel, Map};
use crate::tensor::launch::{self, Blocks, Prepared};
use crate::tensor::prepare_map;
use crate::{Context, Layout, Result, Tensor};

/// The locked values of an update's variables.
pub(super) type Values<'a> = BTreeMap<VarId, MutexGuard<'a, Tensor>>;

pub(super) struct Change {
    /// Its inputs are a set's `written` and then its `others`.
    pub compiled: Compiled,
    /// No variable is in two of them, so they may run in any order.
    pub sets: Vec<Set>,
}

/// Variables of one shape, and the other tensors that their new values depend on.
pub(super) struct Set {
    pub written: Vec<VarId>,
    pub others: Vec<Tensor>,
}

/// A launch that the device has prepared.
pub(super) struct Ready {
    /// Which of its change's sets it runs on.
    sets: Vec<usize>,
    pub kernel: Kernel,
    pub inputs: Vec<Operand>,
    pub outputs: Vec<Operand>,
    pub prepared: Prepared,
}

/// A set whose operands are all runs of neighbours or single numbers.
struct Flat {
    set: usize,
    inputs: Vec<Operand>,
    outputs: Vec<Operand>,
}

impl Change {
    /// What one set reads, and what it writes.
    fn tensors<'a>(&'a self, set: usize, values: &'a Values<'_>) -> [Vec<&'a Tensor>; 2] {
        let Set { written, others } = &self.sets[set];
        let written: Vec<&Tensor> = written.iter().map(|id| &*values[id]).collect();
        let all: Vec<&Tensor> = written.iter().copied().chain(others).collect();
        [self.compiled.reads().map(|input| all[input]).collect(), written]
    }

    /// The blocks of a launch's inputs and outputs.
    pub fn blocks<'a>(&'a self, ready: &Ready, values: &'a Values<'_>) -> Blocks<'a> {
        let sets: Vec<_> = ready.sets.iter().map(|&set| self.tensors(set, values)).collect();
        let side = |side: usize| sets.iter().flat_map(move |set| &set[side]).copied();
        launch::blocks(side(0), side(1))
    }

    /// A launch for each set, or for several if they `may_join` and the device takes them so.
    pub fn prepare(&self, values: &Values<'_>, may_join: bool, cx: &Context) -> Result<Vec<Ready>> {
        let (mut launches, mut alone) = (Vec::new(), Vec::new());
        // By the strides of their inputs, which the sets of one launch share.
        let mut alike = BTreeMap::<Vec<isize>, Vec<Flat>>::new();
        for set in 0..self.sets.len() {
            match may_join.then(|| self.flat(set, values)).flatten() {
                Some(flat) => {
                    let strides = flat.inputs.iter().map(|input| input.layout.strides()[0]);
                    alike.entry(strides.collect()).or_default().push(flat);
                }
                None => alone.push(set),
            }
        }
        for sets in alike.values().flat_map(|sets| sets.chunks(Map::MAX_SETS)) {
            match self.joint(sets, cx)? {
                Some(ready) => launches.push(ready),
                None => alone.extend(sets.iter().map(|flat| flat.set)),
            }
        }
        for set in alone {
            launches.extend(self.single(set, values, cx)?);
        }
        Ok(launches)
    }

    /// `None` if the set cannot be part of a [`Kernel::Maps`].
    fn flat(&self, set: usize, values: &Values<'_>) -> Option<Flat> {
        let [read, written] = self.tensors(set, values);
        let (shape, len) = (written[0].shape(), written[0].numel());
        u32::try_from(len).ok().filter(|&len| len > 0)?;
        let operand = |tensor: &&Tensor| {
            let stride = match tensor.shape() == shape {
                true => tensor.is_contiguous().then_some(1)?,
                false => (tensor.numel() == 1 && tensor.rank() <= shape.len()).then_some(0)?,
            };
            let layout = Layout::from_axes(tensor.layout().offset(), [(len, stride)]);
            Some(Operand { dtype: tensor.dtype(), layout })
        };
        let operands = |tensors: &[&Tensor]| tensors.iter().map(operand).collect::<Option<_>>();
        Some(Flat { set, inputs: operands(&read)?, outputs: operands(&written)? })
    }

    /// `None` if these sets are better or only run one at a time.
    fn joint(&self, sets: &[Flat], cx: &Context) -> Result<Option<Ready>> {
        let (Kernel::Map(map), [_, _, ..]) = (&self.compiled.kernel, sets) else { return Ok(None) };
        map.program().nodes().iter().try_for_each(|&(_, dtype)| cx.check_dtype(dtype))?;
        let kernel = Kernel::Maps(map.clone());
        let inputs: Vec<_> = sets.iter().flat_map(|flat| &flat.inputs).copied().collect();
        let outputs: Vec<_> = sets.iter().flat_map(|flat| &flat.outputs).copied().collect();
        let prepared = launch::prepare(cx, &kernel, &inputs, &outputs)?;
        let sets = sets.iter().map(|flat| flat.set).collect();
        Ok(prepared.map(|prepared| Ready { sets, kernel, inputs, outputs, prepared }))
    }

    /// `None` if the set is empty.
    fn single(&self, set: usize, values: &Values<'_>, cx: &Context) -> Result<Option<Ready>> {
        let [read, written] = self.tensors(set, values);
        let map = prepare_map(&self.compiled, [&read, &written], cx)?;
        Ok(map.map(|([inputs, outputs], prepared)| {
            let kernel = self.compiled.kernel.clone();
            Ready { sets: vec![set], kernel, inputs, outputs, prepared }
        }))
    }
}
