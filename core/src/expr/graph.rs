//! The graph that `Expr`s are written into, and its translation to a kernel.
//!
//! The graph being traced belongs to the thread, so that an `Expr` is a small `Copy` handle with no
//! lifetime. A mistake is noted in the graph and reported when the trace ends.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;

use smallvec::{SmallVec, smallvec};

use super::{Expr, Repr};
use crate::kernel::{Constant, Kernel, Map, Node, NodeId, Program, Unary};
use crate::{DType, Error, Result, op};

/// The gradient of a function's argument, from that of its value, the argument and the value.
pub(super) type Rule = fn(Expr, Expr, Expr) -> Expr;

#[derive(Clone, Copy)]
pub(super) enum Definition {
    Node(Node),
    /// `value`, whose gradient goes to `argument` by `rule`, or nowhere.
    Alias {
        value: NodeId,
        rule: Option<(NodeId, Rule)>,
    },
}

impl Definition {
    /// Visits the definitions whose values it needs.
    #[inline]
    pub(super) fn each_read(&self, mut visit: impl FnMut(usize)) {
        match *self {
            Self::Node(node) => node.operands().for_each(|read| visit(read as usize)),
            Self::Alias { value, .. } => visit(value as usize),
        }
    }
}

/// Room for functions that add dead definitions and for gradients, before those are pruned.
const MAX_DEFINITIONS: usize = 16 * Program::MAX_NODES;

/// A traced function. Its first definitions are its inputs.
#[derive(Clone, Default)]
pub(crate) struct Graph {
    pub(super) definitions: SmallVec<[(Definition, DType); 8]>,
    pub(super) constants: SmallVec<[Constant; 4]>,
    pub(super) inputs: SmallVec<[DType; 8]>,
    pub(super) outputs: SmallVec<[(NodeId, DType); 4]>,
}

/// A graph as a kernel.
pub(crate) struct Compiled {
    pub(crate) kernel: Kernel,
    /// Which of the graph's inputs the kernel reads, in its order.
    pub(crate) used: SmallVec<[u16; 8]>,
    /// Whether it has a node that not every device or shape allows: one of 64 bits, or an index.
    pub(crate) is_demanding: bool,
}

impl Compiled {
    #[inline]
    pub(crate) fn program(&self) -> &Program {
        match &self.kernel {
            Kernel::Map(map) => &map.program,
            _ => unreachable!("a graph compiles to a map"),
        }
    }

    /// The positions among the graph's inputs of those that the kernel reads.
    #[inline]
    pub(crate) fn reads(&self) -> impl Iterator<Item = usize> {
        self.used.iter().map(|&input| input as usize)
    }
}

pub(super) struct Tracing {
    /// Tells this trace's `Expr`s from those that escaped another.
    id: u64,
    pub(super) graph: Graph,
    error: Option<Box<Error>>,
}

thread_local! {
    /// With no destructor, so that those of other thread-locals can still compute. Between traces it
    /// owns nothing.
    static TRACING: ManuallyDrop<RefCell<Option<Tracing>>> =
        const { ManuallyDrop::new(RefCell::new(None)) };
    static TRACES: Cell<u64> = const { Cell::new(0) };
}

fn replace(tracing: Option<Tracing>) -> Option<Tracing> {
    TRACING.with(|running| running.replace(tracing))
}

/// Puts back the enclosing trace, also if the user's closure panics.
struct Restore(Option<Tracing>);

impl Drop for Restore {
    fn drop(&mut self) {
        replace(self.0.take());
    }
}

/// Edits the running trace. Outside one, gives an `Expr` that no trace accepts.
pub(super) fn edit(change: impl FnOnce(&mut Tracing) -> Result<Expr>) -> Expr {
    TRACING.with(|running| {
        let Some(tracing) = &mut *running.borrow_mut() else { return Expr::INVALID };
        change(tracing).unwrap_or_else(|error| {
            tracing.error.get_or_insert(Box::new(error));
            Expr::INVALID
        })
    })
}

impl Tracing {
    pub(super) fn handle(&self, node: NodeId, dtype: DType) -> Expr {
        Expr::new(Repr::Node { trace: self.id, node, dtype })
    }

    pub(super) fn push(&mut self, definition: Definition, dtype: DType) -> Result<Expr> {
        let node = self.graph.definitions.len();
        if node >= MAX_DEFINITIONS {
            return Err(too_many("operations", Program::MAX_NODES));
        }
        self.graph.definitions.push((definition, dtype.compute()));
        Ok(self.handle(node as NodeId, dtype))
    }

    /// The node of `expr`, which must have `dtype` or be a number that fits it.
    pub(super) fn node(&mut self, expr: Expr, dtype: DType) -> Result<NodeId> {
        match expr.repr {
            Repr::Node { trace, .. } if trace != self.id => {
                Err(op::invalid("an Expr was used outside the closure that made it"))
            }
            Repr::Node { dtype: own, .. } if own != dtype => Err(op::dtype_mismatch(dtype, own)),
            Repr::Node { node, .. } => Ok(node),
            Repr::Number(value) => {
                let constant = Node::Constant(self.graph.constants.len() as u16);
                let expr = self.push(Definition::Node(constant), dtype)?;
                self.graph.constants.push(super::constant(value, dtype)?);
                self.node(expr, dtype)
            }
        }
    }

    /// The dtype in which `exprs` meet: that of the first that has one.
    pub(super) fn common_dtype(&self, exprs: &[Expr]) -> DType {
        if let Some(dtype) = exprs.iter().find_map(|expr| expr.dtype()) {
            return dtype;
        }
        let any = |test: fn(&Repr) -> bool| exprs.iter().any(|expr| test(&expr.repr));
        if any(|repr| matches!(repr, Repr::Number(crate::Scalar::Float(_)))) {
            self.graph.inputs.iter().copied().find(|d| d.is_float()).unwrap_or(DType::F32)
        } else if any(|repr| matches!(repr, Repr::Number(crate::Scalar::Int(_)))) {
            DType::I32
        } else {
            DType::Bool
        }
    }
}

fn too_many(what: &str, limit: usize) -> Error {
    op::too_large(format!("one map can have at most {limit} {what}; split it"))
}

impl Graph {
    /// Calls `function` on one `Expr` for each input dtype.
    pub(crate) fn trace<O: AsRef<[Expr]>>(
        inputs: impl Iterator<Item = DType>,
        function: impl FnOnce(&[Expr]) -> O,
    ) -> Result<Self> {
        let mut graph = Self { inputs: inputs.collect(), ..Self::default() };
        if graph.inputs.len() > Program::MAX_OPERANDS {
            return Err(too_many("inputs and outputs", Program::MAX_OPERANDS));
        }
        for (input, dtype) in graph.inputs.iter().enumerate() {
            graph.definitions.push((Definition::Node(Node::Input(input as u16)), dtype.compute()));
        }
        graph.extend(|trace, graph| {
            let inputs = graph.iter().enumerate();
            let node =
                |(node, &dtype)| Expr::new(Repr::Node { trace, node: node as NodeId, dtype });
            function(&inputs.map(node).collect::<SmallVec<[Expr; 4]>>())
        })
    }

    /// Traces `function`, given the trace's id and the input dtypes, after the definitions so far.
    /// What it returns are the outputs.
    pub(super) fn extend<O: AsRef<[Expr]>>(
        self,
        function: impl FnOnce(u64, &[DType]) -> O,
    ) -> Result<Self> {
        let id = TRACES.get() + 1;
        TRACES.set(id);
        let inputs = self.inputs.clone();
        let _restore = Restore(replace(Some(Tracing { id, graph: self, error: None })));
        let outputs = function(id, &inputs);
        Self::close(outputs.as_ref())
    }

    fn close(outputs: &[Expr]) -> Result<Self> {
        let mut tracing = replace(None).expect("nested traces put the enclosing one back");
        if let Some(error) = tracing.error {
            return Err(*error);
        }
        tracing.graph.outputs.clear();
        for &output in outputs {
            let dtype = tracing.common_dtype(&[output]);
            let node = tracing.node(output, dtype)?;
            tracing.graph.outputs.push((node, dtype));
        }
        Ok(tracing.graph)
    }

    pub(crate) fn input_count(&self) -> usize {
        self.inputs.len()
    }

    pub(crate) fn output_dtypes(&self) -> impl Iterator<Item = DType> {
        self.outputs.iter().map(|&(_, dtype)| dtype)
    }

    pub(crate) fn is_random(&self) -> bool {
        self.definitions
            .iter()
            .any(|(definition, _)| matches!(definition, Definition::Node(Node::Random(_))))
    }

    /// The kernel, with only what the outputs need.
    pub(crate) fn compile(&self) -> Result<Compiled> {
        // Storing rounds anyway.
        let stored =
            |&(node, dtype): &(NodeId, DType)| match (self.definitions[node as usize].0, dtype) {
                (Definition::Node(Node::Unary(Unary::RoundF16, value)), DType::F16)
                | (Definition::Node(Node::Unary(Unary::RoundBF16, value)), DType::BF16) => {
                    (value, dtype)
                }
                _ => (node, dtype),
            };
        let mut live: SmallVec<[bool; 32]> = smallvec![false; self.definitions.len()];
        for (node, _) in self.outputs.iter().map(stored) {
            live[node as usize] = true;
        }
        for (id, (definition, _)) in self.definitions.iter().enumerate().rev() {
            if live[id] {
                definition.each_read(|read| live[read] = true);
            }
        }

        let mut map = Map::default();
        let mut used = SmallVec::new();
        let mut renamed: SmallVec<[NodeId; 32]> = smallvec![0; self.definitions.len()];
        for (id, &(definition, dtype)) in
            self.definitions.iter().enumerate().filter(|&(id, _)| live[id])
        {
            let new = |old: NodeId| renamed[old as usize];
            let node = match definition {
                Definition::Alias { value, .. } => {
                    renamed[id] = new(value);
                    continue;
                }
                Definition::Node(Node::Input(input)) => {
                    used.push(input);
                    map.program.inputs.push(self.inputs[input as usize]);
                    Node::Input(used.len() as u16 - 1)
                }
                Definition::Node(Node::Constant(constant)) => {
                    map.constants.push(self.constants[constant as usize]);
                    Node::Constant(map.constants.len() as u16 - 1)
                }
                Definition::Node(node) => node.renamed(new),
            };
            renamed[id] = map.program.nodes.len() as NodeId;
            map.program.nodes.push((node, dtype));
        }
        for (node, dtype) in self.outputs.iter().map(stored) {
            map.program.outputs.push((renamed[node as usize], dtype));
        }

        if map.program.nodes.len() > Program::MAX_NODES {
            Err(too_many("operations", Program::MAX_NODES))
        } else if map.constants.len() > Program::MAX_CONSTANTS {
            Err(too_many("constants", Program::MAX_CONSTANTS))
        } else if used.len() + self.outputs.len() > Program::MAX_OPERANDS {
            Err(too_many("inputs and outputs", Program::MAX_OPERANDS))
        } else {
            let demands = |&(node, dtype): &(Node, DType)| node == Node::Index || dtype.size() == 8;
            let is_demanding = map.program.nodes.iter().any(demands);
            Ok(Compiled { kernel: Kernel::Map(map), used, is_demanding })
        }
    }
}
