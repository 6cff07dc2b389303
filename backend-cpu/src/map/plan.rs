//! A program as steps: what computes each node, how often, and where its value lies meanwhile.

use ebbtide_core::DType;
use ebbtide_core::kernel::{Constant, Map, Node, NodeId};
use smallvec::{SmallVec, smallvec};

use super::chain::{LINKS, Op, TOGETHER, can_link};
use super::ops::Function;
use crate::operands::{Bound, Operands};
use crate::simd::lanes;

/// The slot through which narrow dtypes pass, if there are any.
pub(super) const STAGING: u16 = 0;
/// A chain takes rows of this length where they lie. Shorter ones are quicker to pack first.
pub(super) const LONG_ROW: usize = 64;
/// From this length on, starting a row costs next to nothing.
const VERY_LONG_ROW: usize = 4 * TOGETHER;

#[derive(Clone, Copy)]
pub(super) enum Action {
    Repeat(Constant, DType),
    /// An input, and whether to copy it even if it could be read in place.
    Load(u16, bool),
    Count,
    Apply(Function, [NodeId; 4]),
    /// Where its links start and end in [`Plan::links`], and their type.
    Chain([u16; 2], DType),
}

/// Where a link finds its operand.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Node(NodeId),
    Input(u16),
    Constant(u16),
    None,
}

/// What a value differs with.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Varies {
    Never,
    /// It is one row, broadcast over the others.
    WithColumn,
    Always,
}

/// What makes the values of one node.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub(super) node: usize,
    pub(super) action: Action,
    pub(super) varies: Varies,
    /// None of its operands has the same. A value that may serve many tiles shares it with nothing.
    pub(super) slot: u16,
    /// An output that it is for.
    pub(super) output: Option<u8>,
    /// Whether nothing else uses it.
    pub(super) is_final: bool,
}

/// There is no step for a node that lies inside a chain, or that only chains read in place.
#[derive(Default)]
pub(super) struct Plan {
    pub(super) steps: SmallVec<[Step; 12]>,
    pub(super) links: SmallVec<[(Op, Source); 12]>,
    pub(super) slots: usize,
}

/// What is known of a node before its step is chosen.
#[derive(Clone, Copy)]
struct Facts {
    varies: Varies,
    /// By nodes and by outputs.
    uses: u16,
    can_link: bool,
    /// The last step that reads it, [`KEPT`] for an output, or 0.
    last_reader: usize,
}

const KEPT: usize = usize::MAX;

impl Plan {
    /// Plans a map. The first `unread` inputs may not be read where they lie. If its tiles are
    /// `narrow`, their rows may be much shorter than the operands'.
    pub(super) fn fill(&mut self, map: &Map, operands: &Operands<'_>, unread: usize, narrow: bool) {
        let (nodes, outputs) = (map.program().nodes(), map.program().outputs());
        let (inputs, lanes) = (operands.inputs(), lanes::<f32>());
        // A call is worth its cost only in wide vectors and long rows. A packed input is one row.
        let is_single = nodes.len() <= 3;
        let runs: SmallVec<[_; 8]> =
            inputs.iter().map(|input| run_in_place(input, is_single)).collect();
        let are_long = runs.iter().flatten().all(|&len| len >= VERY_LONG_ROW);
        let with_calls = lanes >= 8 && !narrow && are_long;
        let blank = Facts { varies: Varies::Never, uses: 0, can_link: false, last_reader: 0 };
        let facts: &mut [Facts] = &mut SmallVec::<[_; 32]>::from_elem(blank, nodes.len());
        for (id, &(node, dtype)) in nodes.iter().enumerate() {
            let mut varies = match node {
                Node::Input(at) => variation(&inputs[usize::from(at)]),
                Node::Index => Varies::Always,
                _ => Varies::Never,
            };
            for operand in node.operands().map(usize::from) {
                facts[operand].uses += 1;
                varies = varies.max(facts[operand].varies);
            }
            let can_link = lanes > 1 && dtype.is_float() && can_link(node, with_calls);
            facts[id] = Facts { varies, can_link: can_link && varies == Varies::Always, ..blank };
        }
        for &(id, _) in outputs {
            let facts = &mut facts[usize::from(id)];
            (facts.uses, facts.last_reader) = (facts.uses + 1, KEPT);
        }

        let source = |id: NodeId| match nodes[usize::from(id)].0 {
            Node::Constant(at) => Source::Constant(at),
            Node::Input(at) if usize::from(at) >= unread && runs[usize::from(at)].is_some() => {
                Source::Input(at)
            }
            _ => Source::Node(id),
        };
        for (id, &(node, dtype)) in nodes.iter().enumerate().rev() {
            let Facts { varies, uses, can_link, last_reader } = facts[id];
            let action = match node {
                _ if last_reader == 0 => continue,
                _ if can_link => self.add_chain(id, (nodes, facts), source),
                Node::Constant(at) => Action::Repeat(map.constants()[usize::from(at)], dtype),
                // An input that is also stored must outlive the stores before its own.
                Node::Input(at) => Action::Load(at, outputs.len() > 1 && last_reader == KEPT),
                Node::Index => Action::Count,
                _ => {
                    let mut used = [0; 4];
                    used.iter_mut().zip(node.operands()).for_each(|(place, id)| *place = id);
                    Action::Apply(Function::new(node, dtype, nodes[usize::from(used[0])].1), used)
                }
            };
            let output = outputs.iter().position(|output| usize::from(output.0) == id);
            let output = output.filter(|_| varies == Varies::Always).map(|index| index as u8);
            let step = Step { node: id, action, varies, slot: 0, output, is_final: uses == 1 };
            for read in self.reads(&step, nodes) {
                facts[read].last_reader = facts[read].last_reader.max(id);
            }
            self.steps.push(step);
        }
        self.steps.reverse();

        let mut dtypes =
            inputs.iter().map(|input| input.dtype).chain(outputs.iter().map(|to| to.1));
        let staged = dtypes.any(|dtype| dtype.compute() != dtype);
        self.give_slots(STAGING + u16::from(staged), nodes, facts);
    }

    /// The chain that ends with a node.
    fn add_chain(
        &mut self,
        mut id: usize,
        (nodes, facts): (&[(Node, DType)], &[Facts]),
        source: impl Fn(NodeId) -> Source,
    ) -> Action {
        let (start, dtype) = (self.links.len(), nodes[id].1);
        let joins =
            |id: NodeId| facts[usize::from(id)].can_link && facts[usize::from(id)].uses == 1;
        loop {
            let (link, before) = match nodes[id].0 {
                // Going on with the later operand keeps fewer values waiting.
                Node::Binary(op, a, b) if joins(b) && (b > a || !joins(a)) => {
                    ((Op::With(op, true), source(a)), b)
                }
                Node::Binary(op, a, b) => ((Op::With(op, false), source(b)), a),
                node @ Node::Unary(_, a) => {
                    ((Op::Call(Function::new(node, dtype, dtype)), Source::None), a)
                }
                node => unreachable!("{node:?} is no link"),
            };
            self.links.push(link);
            if !joins(before) || self.links.len() - start == LINKS - 1 {
                self.links.push((Op::Start, source(before)));
                self.links[start..].reverse();
                return Action::Chain([start as u16, self.links.len() as u16], dtype);
            }
            id = before.into();
        }
    }

    #[inline]
    pub(super) fn links_of(&self, [start, end]: [u16; 2]) -> &[(Op, Source)] {
        &self.links[start.into()..end.into()]
    }

    /// The nodes whose values a step reads.
    fn reads(&self, step: &Step, nodes: &[(Node, DType)]) -> impl Iterator<Item = usize> {
        let (links, node) = match step.action {
            Action::Chain(links, _) => (self.links_of(links), Node::Index),
            _ => (&[][..], nodes[step.node].0),
        };
        let linked = links.iter().filter_map(|link| match link.1 {
            Source::Node(id) => Some(id),
            _ => None,
        });
        linked.chain(node.operands()).map(usize::from)
    }

    fn give_slots(&mut self, mut slots: u16, nodes: &[(Node, DType)], facts: &mut [Facts]) {
        let mut free = SmallVec::<[u16; 32]>::new();
        let mut given: SmallVec<[u16; 64]> = smallvec![0; nodes.len()];
        for index in 0..self.steps.len() {
            let step = self.steps[index];
            let reused = if step.varies == Varies::Always { free.pop() } else { None };
            given[step.node] = reused.unwrap_or(slots);
            slots += u16::from(reused.is_none());
            for read in self.reads(&step, nodes) {
                if facts[read].last_reader == step.node && facts[read].varies == Varies::Always {
                    facts[read].last_reader = KEPT;
                    free.push(given[read]);
                }
            }
            self.steps[index].slot = given[step.node];
        }
        self.slots = slots.into();
    }
}

/// How long the rows of an input are, if a chain had best read it where it lies. A map of a single
/// operation starts a row more quickly.
fn run_in_place(input: &Bound<'_>, is_single: bool) -> Option<usize> {
    let mut axes = input.operand.layout.axes().rev();
    let Some((mut run, step @ 0..=2)) = axes.next() else { return None };
    let len = run;
    // Rows that follow one another are one.
    if let Some((rows, _)) = axes.next().filter(|&(_, down)| down == step * len as isize) {
        run *= rows;
    }
    let is_native = input.dtype.compute() == input.dtype;
    let least = if is_single && is_native { 2 * LONG_ROW } else { VERY_LONG_ROW };
    match variation(input) {
        Varies::Never => Some(usize::MAX),
        // Packed once, it serves many tiles.
        Varies::WithColumn => (len >= least && step < 2).then_some(len),
        Varies::Always => (run >= LONG_ROW && (step < 2 || is_native)).then_some(run),
    }
}

fn variation(input: &Bound<'_>) -> Varies {
    let mut repeats = input.operand.layout.axes().rev().map(|(len, stride)| len > 1 && stride == 0);
    match (repeats.next(), input.operand.layout.rank() > 1, repeats.all(|repeats| repeats)) {
        (Some(true), _, true) => Varies::Never,
        (_, true, true) => Varies::WithColumn,
        _ => Varies::Always,
    }
}
