//! The tape: a flat list of how to undo each operation's step in the chain rule.
//!
//! One `grad` call owns it. Tensors hold it weakly, those that it has saved too, so there are no cycles
//! and nothing to drop recursively. The last backward pass drops it first, which makes them constants.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::finished::{Finished, Reporter};
use super::low_rank::{self, LowRank};
use super::script::Replaced;
use super::{Grads, Recorder, Sums, VarId};
use crate::call::{Knowing, Known, Moment};
use crate::{CallSite, Error, Layout, Op, Result, Tensor, op};

/// A recorded tensor's place among the gradients.
pub(super) type Slot = usize;
pub(crate) type Gradients = SmallVec<[Option<Tensor>; 2]>;
pub(super) type Inputs = SmallVec<[Option<Slot>; 3]>;

/// One step of backward. Running uses it up, so that it can free what it saved as it goes.
pub(super) trait Backward: Send {
    /// From the outputs' gradients to those of the inputs that it has not added to the sums itself.
    fn run(self: Box<Self>, dys: Gradients, sums: &mut Sums) -> Result<Gradients>;

    fn duplicate(&self) -> Box<dyn Backward>;
}

impl<F> Backward for F
where
    F: FnOnce(Gradients, &mut Sums) -> Result<Gradients> + Clone + Send + 'static,
{
    fn run(self: Box<Self>, dys: Gradients, sums: &mut Sums) -> Result<Gradients> {
        self(dys, sums)
    }

    fn duplicate(&self) -> Box<dyn Backward> {
        Box::new(self.clone())
    }
}

impl Clone for Box<dyn Backward> {
    fn clone(&self) -> Self {
        (**self).duplicate()
    }
}

/// How many tapes there are, on all threads.
static RUNNING: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Tape {
    pub(super) entries: Mutex<Entries>,
    pub(super) replaced: Arc<Replaced>,
    /// How many entries there were when each variable was first read.
    first_reads: Mutex<FxHashMap<VarId, usize>>,
    /// Whether it records the second run of a checkpointed block.
    pub(super) repeats: bool,
    start: Moment,
}

#[derive(Default)]
pub(super) struct Entries {
    pub(super) entries: Vec<Entry>,
    pub(super) leaves: FxHashMap<VarId, Slot>,
    /// One for each slot. That of a view is the contiguous tensor whose elements it shows, with its layout.
    pub(super) bases: Vec<Option<Arc<(Slot, Layout)>>>,
    /// Whether a backward pass has been recorded here.
    pub(super) is_swept: bool,
}

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) inputs: Inputs,
    pub(super) outputs: std::ops::Range<Slot>,
    pub(super) site: CallSite,
    pub(super) known: Option<Arc<Known>>,
    pub(super) backward: Box<dyn Backward>,
    /// See [`Recorder::differentiable`].
    pub(super) is_differentiable: bool,
    /// Whether it may depend on variables that are not among its inputs.
    pub(super) reads_variables: bool,
}

impl Entry {
    /// Attributes this thread's work to the forward call.
    pub(super) fn resume(&self) -> (Option<Knowing>, Op) {
        (self.known.as_deref().map(Known::resume), self.site.resume())
    }
}

/// How a tensor depends on variables.
#[derive(Clone)]
pub(crate) struct Trace(pub(super) Link);

#[derive(Clone)]
pub(super) enum Link {
    Recorded(Weak<Tape>, Slot),
    /// It comes from a variable that was read outside any `grad`, at this moment, while one was
    /// running. That is inference, or a job of that `grad` which was not carried. Which one shows only
    /// if the tensor reaches the tape.
    Stray(Moment),
    /// It stands for this sum, which only some operations can take.
    LowRank(Arc<LowRank>),
}

impl Trace {
    /// That of a variable which is read outside `grad`.
    pub(super) fn outside() -> Option<Self> {
        (RUNNING.load(Relaxed) > 0).then(|| Self(Link::Stray(Moment::now())))
    }

    /// That of a result of `inputs`, none of which is recorded.
    #[inline]
    pub(crate) fn stray_among(inputs: &[&Tensor]) -> Option<Self> {
        let latest = inputs.iter().filter_map(|input| input.trace()?.stray()).max()?;
        Some(Self(Link::Stray(latest)))
    }

    /// Gives that to each of the results.
    pub(crate) fn pass_stray(inputs: &[&Tensor], results: &mut [Tensor]) {
        if let Some(stray) = Self::stray_among(inputs) {
            results.iter_mut().for_each(|result| result.set_trace(stray.clone()));
        }
    }

    pub(crate) fn is_live(&self) -> bool {
        match &self.0 {
            Link::Recorded(tape, _) => tape.strong_count() > 0,
            Link::Stray(_) => false,
            // This keeps it from the kernels that take only constants.
            Link::LowRank(_) => true,
        }
    }

    pub(crate) fn stray(&self) -> Option<Moment> {
        match self.0 {
            Link::Stray(moment) if RUNNING.load(Relaxed) > 0 => Some(moment),
            _ => None,
        }
    }

    pub(super) fn tape(&self) -> Option<Arc<Tape>> {
        match &self.0 {
            Link::Recorded(tape, _) => tape.upgrade(),
            Link::Stray(_) | Link::LowRank(_) => None,
        }
    }
}

pub(super) fn nested() -> Error {
    Error::NestedGrad { op: op::name() }
}

impl Tape {
    pub(super) fn new(repeats: bool) -> Arc<Self> {
        RUNNING.fetch_add(1, Relaxed);
        let (entries, replaced, first_reads) = Default::default();
        Arc::new(Self { entries, replaced, first_reads, repeats, start: Moment::event() })
    }

    pub(super) fn note_read(&self, var: VarId) {
        let before = self.entries.lock().entries.len();
        let mut first_reads = self.first_reads.lock();
        first_reads.entry(var).and_modify(|first| *first = before.min(*first)).or_insert(before);
    }

    /// Marks `tensor` as the value of `leaf`.
    pub(super) fn watch(self: &Arc<Self>, leaf: VarId, tensor: &mut Tensor) {
        let Entries { leaves, bases, .. } = &mut *self.entries.lock();
        let slot = *leaves.entry(leaf).or_insert_with(|| {
            bases.push(None);
            bases.len() - 1
        });
        tensor.set_trace(Trace(Link::Recorded(Arc::downgrade(self), slot)));
    }

    pub(super) fn len(&self) -> usize {
        self.entries.lock().entries.len()
    }

    /// The same elements in a new slot, also if they were a constant.
    pub(super) fn alias(self: &Arc<Self>, tensor: &Tensor) -> Result<Tensor> {
        let recorder = Recorder::on(self.clone(), &[tensor])?.differentiable();
        Ok(recorder.one(tensor.detach(), |dy| Ok([Some(dy)])))
    }

    /// The slot of a tensor on this tape, or `None` for a constant.
    pub(super) fn slot(&self, tensor: &Tensor) -> Result<Option<Slot>> {
        match tensor.trace().map(|trace| &trace.0) {
            Some(Link::Recorded(tape, slot)) if std::ptr::eq(tape.as_ptr(), self) => {
                Ok(Some(*slot))
            }
            Some(Link::Recorded(tape, _)) if tape.strong_count() > 0 => Err(nested()),
            Some(Link::LowRank(_)) => Err(low_rank::unsupported()),
            Some(Link::Stray(read)) if *read > self.start => Err(op::invalid(
                "a variable was read on another thread while grad ran, so its gradient would be \
                 lost; run that work through `carry`, or `detach` its result if it is a constant",
            )),
            _ => Ok(None),
        }
    }

    /// Adds to `grads` the gradients of the leaves, given that of `output`. Each entry is dropped, with
    /// what it saved, as soon as it has run. `finished` is shown each gradient once it is complete.
    pub(super) fn backward(
        self: Arc<Self>,
        output: Tensor,
        seed: Tensor,
        grads: &mut Grads,
        finished: Option<Finished<'_, crate::AnyDevice>>,
    ) -> Result<()> {
        let reads = || std::mem::take(&mut *self.first_reads.lock());
        let mut reporter = finished.map(|finished| Reporter::new(finished, reads()));
        let Some(last) = self.slot(&output)? else { return Ok(()) };
        let Entries { mut entries, leaves, is_swept, .. } =
            std::mem::take(&mut *self.entries.lock());
        drop((self, output));

        // A block that ran again adds to what its variables already have.
        let begun = leaves.iter().filter_map(|(&leaf, &slot)| Some((slot, grads.take(leaf)?)));
        let pending = begun.collect();
        let mut sums = Sums { pending, ..Sums::new(grads, is_swept) };
        sums.add(last, seed)?;
        while let Some(entry) = entries.pop() {
            if let Some(reporter) = &mut reporter {
                reporter.report(entries.len() + 1, &leaves, &mut sums)?;
            }
            let outputs: Gradients =
                entry.outputs.clone().map(|slot| sums.pending.remove(&slot)).collect();
            if outputs.iter().all(Option::is_none) {
                continue;
            }
            let _running = entry.resume();
            let gradients = entry.backward.run(outputs, &mut sums)?;
            for (slot, gradient) in entry.inputs.into_iter().zip(gradients) {
                if let (Some(slot), Some(gradient)) = (slot, gradient) {
                    sums.add(slot, gradient)?;
                }
            }
        }
        for (leaf, slot) in leaves {
            if let Some(gradient) = sums.pending.remove(&slot) {
                sums.grads.add(leaf, gradient)?;
            }
        }
        reporter.map_or(Ok(()), |reporter| reporter.check(sums.grads))
    }
}

impl Drop for Tape {
    fn drop(&mut self) {
        RUNNING.fetch_sub(1, Relaxed);
    }
}
