//! What belongs to the call that a thread is running: its operation, journal, tape, script, budgets,
//! labels and deferred step.
//!
//! It is one value. A thread holds the one that it is running, sets it aside to run a job of another's
//! (`stealing`), and lends it to other threads only when asked (`carry`).

mod carry;
mod known;
mod stealing;

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

pub use self::carry::{Carry, carry};
use self::known::Knowledge;
pub(crate) use self::known::{Knowing, Known, added_height, known};
pub(crate) use self::stealing::Fence;
use crate::CallSite;
use crate::autodiff::Recording;
use crate::defer::Deferral;
use crate::journal::Journal;
use crate::memory::Scopes;

pub(crate) struct Call {
    /// The outermost running operation.
    pub(crate) op: Cell<Option<CallSite>>,
    knowledge: RefCell<Knowledge>,
    pub(crate) journal: RefCell<Journal>,
    /// Of the innermost `carry`. A transaction that begins inside that holds it, which stops its jobs.
    pub(crate) lent: RefCell<Weak<()>>,
    pub(crate) surroundings: RefCell<Surroundings>,
}

/// What the closures that a call is inside have set up. Threads can share it.
#[derive(Clone)]
pub(crate) struct Surroundings {
    pub(crate) recording: Recording,
    pub(crate) scopes: Option<Arc<Scopes>>,
    pub(crate) deferral: Option<Arc<Deferral>>,
}

thread_local! {
    /// With no destructor, so that those of other thread-locals can still compute. Between calls it
    /// owns nothing.
    static CURRENT: ManuallyDrop<Call> = const { ManuallyDrop::new(Call::none()) };
}

impl Call {
    const fn none() -> Self {
        let surroundings =
            RefCell::new(Surroundings { recording: Recording::NONE, scopes: None, deferral: None });
        Self {
            op: Cell::new(None),
            knowledge: RefCell::new(Knowledge::new()),
            journal: RefCell::new(Journal::new()),
            lent: RefCell::new(Weak::new()),
            surroundings,
        }
    }

    /// Runs `work` as this call, with the thread's own set aside.
    fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        let swap = || {
            with(|current| {
                current.op.swap(&self.op);
                current.knowledge.swap(&self.knowledge);
                current.journal.swap(&self.journal);
                current.lent.swap(&self.lent);
                current.surroundings.swap(&self.surroundings);
            });
        };
        swap();
        let _back = Finally(Some(swap));
        work()
    }
}

/// Runs its closure when dropped, so also after a panic.
struct Finally<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Drop for Finally<F> {
    fn drop(&mut self) {
        if let Some(last) = self.0.take() {
            last();
        }
    }
}

#[inline(always)]
pub(crate) fn with<T>(read: impl FnOnce(&Call) -> T) -> T {
    // With `read` inside it, this would not always be inlined.
    let call = CURRENT.with(std::ptr::from_ref);
    // SAFETY: it is this thread's, and is never dropped.
    read(unsafe { &*call })
}

/// Runs `work`, which may be a user's, in changed surroundings.
pub(crate) fn within<T>(change: impl FnOnce(&mut Surroundings), work: impl FnOnce() -> T) -> T {
    let mut inner = with(|call| call.surroundings.borrow().clone());
    change(&mut inner);
    let outer = with(|call| call.surroundings.replace(inner));
    let _back = Finally(Some(|| drop(with(|call| call.surroundings.replace(outer)))));
    let _fence = Fence::new();
    work()
}

/// A place in the order of events on all threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(u64);

static CLOCK: AtomicU64 = AtomicU64::new(0);

impl Moment {
    /// After every event so far, and not after any to come.
    pub(crate) fn now() -> Self {
        Self(CLOCK.load(Relaxed))
    }

    /// That of a new event.
    pub(crate) fn event() -> Self {
        Self(CLOCK.fetch_add(1, Relaxed))
    }
}
