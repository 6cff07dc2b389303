//! A traced elementwise function: applying it to tensors, and recording its gradient.

use std::cell::RefCell;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::elementwise::{is_one_run, run, run_one};
use super::launch::Tensors;
use crate::autodiff::{Gradients, Recorder, Saved};
use crate::expr::{Compiled, Graph, Stages};
use crate::shape::{self, Dims};
use crate::{DType, Result, Tensor, op};

type Wanted = SmallVec<[usize; 4]>;

pub(super) struct Function {
    graph: Graph,
    compiled: Compiled,
    /// One for each choice of inputs whose gradients were wanted.
    derivatives: RefCell<Vec<Arc<Derivative>>>,
}

struct Derivative {
    wanted: Wanted,
    stages: Stages,
    /// Which of the function's inputs and outputs the stages read.
    saves: SmallVec<[usize; 4]>,
    /// What the stages compute, for the sake of its own derivative.
    graph: Graph,
}

impl Function {
    pub fn new(graph: Graph) -> Result<Self> {
        Ok(Self { compiled: graph.compile()?, graph, derivatives: RefCell::default() })
    }

    /// Its results, which are recorded if an input is.
    pub fn apply(&self, inputs: &[&Tensor]) -> Result<Tensors> {
        let mut room = Dims::new();
        let shape = common_shape(inputs, &mut room)?;
        let mut results = run(&self.compiled, inputs, shape, inputs[0].context())?;
        if let Some(recorder) = Recorder::of(inputs)? {
            self.record(recorder, inputs, &mut results)?;
        }
        Ok(results)
    }

    /// As [`apply`](Self::apply), for a function with one result.
    #[inline(always)]
    pub fn result(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        // Compiled for the usual operands, the loops over them unroll. With nothing to do afterwards, the
        // tensor is built where it is returned.
        match *inputs {
            [a, b] if !a.is_traced() && !b.is_traced() && are_alike(&[a, b]) => {
                run_one(&self.compiled, (&[a, b], a.shape()), (a.context(), true))
            }
            _ => self.result_of_any(inputs),
        }
    }

    #[inline(never)]
    fn result_of_any(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let (mut room, are_alike) = (Dims::new(), are_alike(inputs));
        let shape = if are_alike { inputs[0].shape() } else { common_shape(inputs, &mut room)? };
        let mut result =
            run_one(&self.compiled, (inputs, shape), (inputs[0].context(), are_alike))?;
        if let Some(recorder) = Recorder::of(inputs)? {
            self.record(recorder, inputs, std::slice::from_mut(&mut result))?;
        }
        Ok(result)
    }

    fn derivative(&self, wanted: Wanted) -> Result<Arc<Derivative>> {
        let known = &mut *self.derivatives.borrow_mut();
        if let Some(found) = known.iter().find(|derivative| derivative.wanted == wanted) {
            return Ok(found.clone());
        }
        let made = Derivative::of(&self.graph, wanted)?;
        known.push(made.clone());
        Ok(made)
    }

    fn record(&self, recorder: Recorder, inputs: &[&Tensor], results: &mut [Tensor]) -> Result<()> {
        if !self.graph.output_dtypes().any(DType::is_float) {
            return Ok(());
        }
        let wanted = needed(&recorder, inputs);
        if wanted.is_empty() {
            recorder.differentiable().push(results, |_, _| Ok(Gradients::new()));
            return Ok(());
        }
        if self.graph.is_random() {
            recorder.check_draws()?;
        }
        self.derivative(wanted)?.record(recorder, inputs, results);
        Ok(())
    }
}

/// Whether they are [one run](is_one_run) of the first one's shape.
#[inline(always)]
fn are_alike(inputs: &[&Tensor]) -> bool {
    inputs.first().is_some_and(|first| is_one_run(inputs, first.shape(), first.context()))
}

fn needed(recorder: &Recorder, inputs: &[&Tensor]) -> Wanted {
    (0..inputs.len()).filter(|&input| recorder.needs(input)).collect()
}

impl Derivative {
    fn of(function: &Graph, wanted: Wanted) -> Result<Arc<Self>> {
        let (stages, graph) = function.derivative(&wanted)?;
        let forward = function.input_count() + function.output_dtypes().count();
        let saves = (0..forward).filter(|&value| stages.reads(value)).collect();
        Ok(Arc::new(Self { wanted, stages, saves, graph }))
    }

    fn record(self: Arc<Self>, mut recorder: Recorder, inputs: &[&Tensor], results: &mut [Tensor]) {
        if self.saves.last().is_some_and(|&value| value >= inputs.len()) {
            recorder.mark(results);
        }
        let forward = |value: usize| {
            inputs.get(value).copied().unwrap_or_else(|| &results[value - inputs.len()])
        };
        let saved: Vec<Saved> = self.saves.iter().map(|&value| forward(value).save()).collect();
        let shapes: SmallVec<[Dims; 2]> = inputs.iter().map(|input| input.shape().into()).collect();
        recorder.differentiable().many(results, move |seeds| self.gradients(saved, seeds, &shapes));
    }

    /// Records the `gradients` that the stages computed, as a map of `saved` and of `seeds`, which
    /// are the values from `first_seed` on.
    fn record_again(
        &self,
        saved: &[Saved],
        (first_seed, seeds): (usize, &[Tensor]),
        gradients: &mut [Tensor],
    ) -> Result<()> {
        let seeds = (first_seed..).zip(seeds).filter(|&(value, _)| self.stages.reads(value));
        let saved = self.saves.iter().copied().zip(saved.iter().map(|tensor| &**tensor));
        let (values, inputs): (Vec<usize>, Vec<&Tensor>) = saved.chain(seeds).unzip();
        let recorded = inputs.iter().any(|input| input.is_recorded());
        let Some(recorder) = Recorder::of(&inputs)?.filter(|_| recorded) else { return Ok(()) };
        let derivative = Self::of(&self.graph.of_inputs(&values), needed(&recorder, &inputs))?;
        derivative.record(recorder, &inputs, gradients);
        Ok(())
    }

    /// Those of the inputs, which had these shapes. `made` starts as the outputs' gradients.
    fn gradients(
        &self,
        saved: Vec<Saved>,
        mut made: Vec<Tensor>,
        shapes: &[Dims],
    ) -> Result<Gradients> {
        let (seeds, forward) = (made.len(), shapes.len() + made.len());
        for kernel in &self.stages.kernels {
            // The kernel does not read the values that were not saved.
            let mut values: SmallVec<[&Tensor; 8]> = smallvec![&made[0]; forward];
            self.saves.iter().zip(&saved).for_each(|(&at, tensor)| values[at] = tensor);
            values.extend(&made);
            let computed = run(kernel, &values, made[0].shape(), made[0].context())?;
            drop(values);
            made.extend(computed);
        }
        if saved.iter().map(|tensor| &**tensor).chain(&made[..seeds]).any(Tensor::is_recorded) {
            let computed = self.stages.outputs.iter().map(|value| value - forward);
            let computed: Vec<usize> = computed.filter(|&at| at >= seeds).collect();
            let mut results: Vec<Tensor> = computed.iter().map(|&at| made[at].clone()).collect();
            self.record_again(&saved, (forward, &made[..seeds]), &mut results)?;
            computed.into_iter().zip(results).for_each(|(at, result)| made[at] = result);
        }
        drop(saved);
        let mut gradients: Gradients = smallvec![None; shapes.len()];
        for (&input, &value) in self.wanted.iter().zip(&self.stages.outputs) {
            gradients[input] = Some(made[value - forward].sum_to(&shapes[input])?);
        }
        Ok(gradients)
    }
}

/// The shape that tensors of one context broadcast to. It is in `room` unless it is the first's.
fn common_shape<'a>(inputs: &[&'a Tensor], room: &'a mut Dims) -> Result<&'a [usize]> {
    let Some(first) = inputs.first() else { return Err(op::invalid("needs at least one input")) };
    let mut is_first = true;
    for input in &inputs[1..] {
        first.context().check_same(input.context())?;
        let shape = if is_first { first.shape() } else { &room[..] };
        if !input.layout().stretches_to(shape) {
            (*room, is_first) = (shape::broadcast(shape, input.shape())?, false);
        }
    }
    Ok(if is_first { first.shape() } else { room })
}
