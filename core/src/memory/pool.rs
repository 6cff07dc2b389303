//! A pool's lock, and the two things that hold a pool without it: pins and a stop.
//!
//! A call to the device runs under a [`Pin`]. To move blocks, one thread at a time stops the others
//! from pinning and allocating and waits for the pins that exist. So any block can move, and what it
//! frees is not taken by another thread.
//!
//! # Lock order
//!
//! A thread takes these from the top down, and holds at most one of each row from 2 to 4:
//!
//! 1. The variables of an update, in the order of their ids, and then the backlog of one deferred step.
//! 2. A stop or a pin of a pool. So a call under a pin needs no stop, and every wait for pins ends.
//!    A copy between two devices pins both pools, in the order of their addresses.
//! 3. A pool's `state`, or the list of pools. A stopped pool lets go of its own to take a neighbour's,
//!    and then never waits for that one's stop.
//! 4. The spill store: a file, the page-locked slabs, or a copy in host memory.
//! 5. The device's own locks.
//!
//! Dropping a block, a hold or a pin may take `state`, so none is dropped from row 3 down. A scope's
//! counter changes only under `state`.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::state::State;
use super::sync::{AtomicUsize, Condvar, Mutex, MutexGuard};
use crate::context::Shared;
use crate::device::AnyDevice;

/// The bit of [`Pool::unpinned`] that says that a stop waits for pins, and what each pin adds.
const AWAITED: usize = 1;
const PIN: usize = 2;

/// The memory of one context.
pub(crate) struct Pool {
    device: AnyDevice,
    pub(super) state: Mutex<State>,
    /// Counts the pins that have gone, which so need no lock. It wraps around.
    unpinned: AtomicUsize,
    /// Signals that a pin has gone during a stop, and that a stop has ended.
    changed: Condvar,
    pub(crate) shared: Shared,
}

/// While it lives, no block of the pool moves.
pub(super) struct Pin<'a>(&'a Pool);

impl<'a> Pin<'a> {
    /// `state` comes from [`Pool::enter`].
    #[inline]
    pub fn new(pool: &'a Pool, state: &mut State) -> Self {
        state.pins = state.pins.wrapping_add(PIN);
        Self(pool)
    }
}

impl Drop for Pin<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.unpinned.fetch_add(PIN, Release) & AWAITED != 0 {
            self.0.wake_stop();
        }
    }
}

impl Pool {
    /// A pool that no other knows of.
    pub(super) fn alone(device: AnyDevice, default_limit: usize) -> Self {
        let state = Mutex::new(State::new(device.clone(), default_limit));
        let (unpinned, changed) = (AtomicUsize::new(0), Condvar::new());
        Self { device, state, unpinned, changed, shared: Shared::default() }
    }

    /// Tells it from every other pool that exists.
    #[inline]
    pub(super) fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub(crate) fn device(&self) -> &AnyDevice {
        &self.device
    }

    #[cold]
    fn wake_stop(&self) {
        // The stop has the lock from its last look until it waits, so it cannot miss this.
        let _state = self.state.lock();
        self.changed.notify_all();
    }

    /// Takes the lock, once no other thread is moving blocks.
    #[inline(always)]
    pub(super) fn enter(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        while state.stopped {
            self.changed.wait(&mut state);
        }
        state
    }
}

/// The pool's state with no pin out and none to come. Blocks may still be freed while the lock is
/// let go, which is at the start and while neighbours release their caches.
pub(super) struct Stopped<'s, 'p> {
    pool: &'s Pool,
    state: &'s mut MutexGuard<'p, State>,
}

impl Deref for Stopped<'_, '_> {
    type Target = State;

    fn deref(&self) -> &State {
        self.state
    }
}

impl DerefMut for Stopped<'_, '_> {
    fn deref_mut(&mut self) -> &mut State {
        self.state
    }
}

impl Drop for Stopped<'_, '_> {
    fn drop(&mut self) {
        self.stopped = false;
        self.pool.changed.notify_all();
    }
}

impl<'s, 'p> Stopped<'s, 'p> {
    /// `state` comes from [`Pool::enter`].
    pub fn new(pool: &'s Pool, state: &'s mut MutexGuard<'p, State>) -> Self {
        state.stopped = true;
        pool.unpinned.fetch_add(AWAITED, Relaxed);
        while pool.unpinned.load(Acquire) != state.pins | AWAITED {
            pool.changed.wait(state);
        }
        pool.unpinned.fetch_sub(AWAITED, Relaxed);
        Self { pool, state }
    }

    /// Runs `work` without the lock, so that it may take that of another pool.
    pub fn unlocked<T>(&mut self, work: impl FnOnce(&Pool) -> T) -> T {
        MutexGuard::unlocked(self.state, || work(self.pool))
    }
}
