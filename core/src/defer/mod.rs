//! Deferred steps: launches wait in a backlog, and are scheduled together when one is needed.
//!
//! The closure runs every time, so scalars, branches and host effects need no care. A flush goes
//! through `fuse`, which joins maps; `schedule`, which picks an order that fits, with `recompute` if
//! it must; and `execute`, which asks for all the memory once before it launches anything.

mod action;
mod backlog;
mod cache;
mod execute;
mod flow;
mod fuse;
mod recompute;
mod schedule;
mod timetable;

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use self::backlog::Backlog;
pub(crate) use self::cache::Schedules;
use crate::device::Operand;
use crate::kernel::Kernel;
use crate::memory::{Access, Block, BlockId, Pending, Pool};
use crate::tensor::launch::Prepared;
use crate::{CallSite, Context, Device, Op, Result, call};

/// The most launches that wait. It bounds the host memory of a step, at about 1 KiB each.
const MOST_PENDING: usize = 1 << 17;

/// An open deferred step.
pub(crate) struct Deferral {
    cx: Context,
    backlog: Mutex<Backlog>,
    /// That of another context.
    around: Option<Arc<Deferral>>,
}

#[inline]
fn find<T>(pool: &Pool, read: impl FnOnce(&Arc<Deferral>) -> T) -> Option<T> {
    call::with(|call| {
        let surroundings = call.surroundings.borrow();
        std::iter::successors(surroundings.deferral.as_ref(), |open| open.around.as_ref())
            .find(|open| std::ptr::eq(&**open.cx.pool(), pool))
            .map(read)
    })
}

/// The running call's step on this pool.
#[inline]
pub(crate) fn current(pool: &Pool) -> Option<Arc<Deferral>> {
    find(pool, Arc::clone)
}

#[inline]
pub(crate) fn is_open(pool: &Pool) -> bool {
    find(pool, |_| ()).is_some()
}

/// Runs `work` eagerly, also inside a deferred step: for state that must outlive a step that fails.
pub fn at_once<T>(work: impl FnOnce() -> T) -> T {
    call::within(|surroundings| surroundings.deferral = None, work)
}

/// Runs what is pending in this call's deferred step, so that the caller sees whether it fits.
pub fn run_pending<D: Device>(cx: &Context<D>) -> Result<()> {
    cx.pool().run_pending()
}

/// An upload takes its memory at once and keeps it until the work that reads it has run. So a step
/// that has uploaded as much as is left runs what it has.
pub(crate) fn before_upload(pool: &Pool, bytes: usize) -> Result<()> {
    let Some(deferral) = current(pool) else { return Ok(()) };
    let backlog = &mut *deferral.backlog.lock();
    if backlog.uploaded > 0 && backlog.uploaded.saturating_add(bytes) > pool.room().free {
        backlog.flush(&deferral.cx, None)?;
    }
    if !backlog.actions.is_empty() {
        backlog.uploaded = backlog.uploaded.saturating_add(bytes);
    }
    Ok(())
}

#[track_caller]
pub(crate) fn run<T>(cx: &Context, step: impl FnOnce() -> Result<T>) -> Result<T> {
    if is_open(cx.pool()) {
        return cx.transaction(step);
    }
    cx.pool().sort_holes();
    let open = Open::new(cx);
    cx.transaction(|| {
        let outcome = call::within(|inner| inner.deferral = Some(open.deferral.clone()), step);
        open.end(outcome.as_ref().err())?;
        outcome
    })
}

/// A step that is closed when this is dropped, so after the rollback if it failed or panicked.
struct Open {
    deferral: Arc<Deferral>,
    site: CallSite,
}

impl Open {
    #[track_caller]
    fn new(cx: &Context) -> Self {
        let around = call::with(|call| call.surroundings.borrow().deferral.clone());
        let deferral = Arc::new(Deferral { cx: cx.clone(), backlog: Mutex::default(), around });
        cx.pool().watch(Arc::downgrade(&deferral) as Weak<dyn Pending>);
        let _op = Op::enter("deferred");
        Self { deferral, site: CallSite::current() }
    }

    /// Runs the work, unless the closure failed. That leaves most of it with no reader.
    fn end(&self, error: Option<&crate::Error>) -> Result<()> {
        let _op = self.site.resume();
        let (backlog, cx) = (&mut *self.deferral.backlog.lock(), &self.deferral.cx);
        let outcome = if error.is_some() { backlog.check() } else { backlog.flush(cx, None) };
        if outcome.is_err() || error.is_some_and(crate::Error::is_out_of_memory) {
            backlog.cancel_writes(cx.pool());
        }
        outcome
    }
}

impl Drop for Open {
    /// What is left after a failure are tensors that the closure stored outside itself.
    fn drop(&mut self) {
        let _op = self.site.resume();
        let (backlog, cx) = (&mut *self.deferral.backlog.lock(), &self.deferral.cx);
        if backlog.flush(cx, None).is_err() {
            backlog.give_up(cx.pool());
        }
    }
}

impl Deferral {
    /// Adds a launch to the backlog.
    pub(crate) fn note(
        &self,
        kernel: &Kernel,
        operands: [&[Operand]; 2],
        blocks: &[(&Block, Access)],
        prepared: Option<Prepared>,
    ) -> Result<()> {
        loop {
            let mut backlog = self.backlog.lock();
            backlog.check()?;
            if backlog.actions.len() >= MOST_PENDING {
                backlog.flush(&self.cx, None)?;
            }
            match backlog.claim(self.cx.pool(), blocks) {
                Ok(homes) => {
                    backlog.push(kernel, operands, &homes, prepared);
                    return Ok(());
                }
                // Another step has the block, and may be waiting for this one's backlog.
                Err((block, access)) => {
                    drop(backlog);
                    self.cx.pool().settle(block, access)?;
                }
            }
        }
    }

    pub(crate) fn flush(&self) -> Result<()> {
        self.backlog.lock().flush(&self.cx, None)
    }
}

impl Pending for Deferral {
    fn settle(&self, block: BlockId, write: bool) -> Result<()> {
        let backlog = &mut *self.backlog.lock();
        match backlog.home_of(block) {
            Some(_) if write => backlog.flush(&self.cx, None),
            Some(home) if backlog.homes[home].claim.claims_to_write() => {
                backlog.flush(&self.cx, Some(home))
            }
            _ => Ok(()),
        }
    }
}
