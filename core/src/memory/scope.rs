//! Budgets and labels: what a call's allocations count against, and are reported under.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::refusal::Cause;
use super::sync::AtomicUsize;
use crate::call::{self, Surroundings};

/// One call of `with_budget` or `with_label`. It lives on in the blocks that were made inside it.
pub(super) struct Scope {
    outer: Option<Arc<Scope>>,
    /// This label and those around it, joined by slashes.
    pub label: Option<Arc<str>>,
    budget: Option<usize>,
    live: AtomicUsize,
}

/// A call's open scopes, from the innermost.
pub(crate) struct Scopes {
    /// The address of the pool that it applies to.
    pool: usize,
    scope: Arc<Scope>,
    around: Option<Arc<Scopes>>,
}

impl Scope {
    /// The innermost that is open for the pool at this address.
    #[inline(always)]
    pub fn current(pool: usize) -> Option<Arc<Self>> {
        let any = call::with(|call| call.surroundings.borrow().scopes.is_some());
        if any { Self::innermost(pool) } else { None }
    }

    fn innermost(pool: usize) -> Option<Arc<Self>> {
        call::with(|call| {
            let surroundings = call.surroundings.borrow();
            std::iter::successors(surroundings.scopes.as_deref(), |open| open.around.as_deref())
                .find(|open| open.pool == pool)
                .map(|open| open.scope.clone())
        })
    }

    pub fn within<T>(
        pool: usize,
        label: Option<&str>,
        budget: Option<usize>,
        work: impl FnOnce(&Self) -> T,
    ) -> T {
        let outer = Self::current(pool);
        let label = match (outer.as_ref().and_then(|outer| outer.label.clone()), label) {
            (Some(around), Some(own)) => Some(format!("{around}/{own}").into()),
            (around, own) => around.or(own.map(Arc::from)),
        };
        let scope = Arc::new(Self { outer, label, budget, live: AtomicUsize::new(0) });
        let open = |Surroundings { scopes, .. }: &mut Surroundings| {
            *scopes = Some(Arc::new(Scopes { pool, scope: scope.clone(), around: scopes.take() }));
        };
        call::within(open, || work(&scope))
    }

    fn and_outer(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |scope| scope.outer.as_deref())
    }

    /// Whether it is `other`, or lies inside that.
    pub fn is_in(&self, other: &Self) -> bool {
        self.and_outer().any(|scope| std::ptr::eq(scope, other))
    }

    /// Whether every budget from here outwards has room for `size` more bytes.
    pub fn allows(&self, size: usize) -> Result<(), Cause> {
        for scope in self.and_outer() {
            let used = scope.live.load(Relaxed);
            if let Some(budget) = scope.budget
                && size > budget - used
            {
                return Err(Cause::Budget { budget, used });
            }
        }
        Ok(())
    }

    /// Of the budgets from here outwards, the one with least room: that room, and the budget.
    pub fn tightest(&self) -> Option<(usize, usize)> {
        let room = |scope: &Self| Some((scope.budget? - scope.live.load(Relaxed), scope.budget?));
        self.and_outer().filter_map(room).min()
    }

    pub fn charge(&self, size: usize) {
        for scope in self.and_outer() {
            scope.live.fetch_add(size, Relaxed);
        }
    }

    pub fn refund(&self, size: usize) {
        for scope in self.and_outer() {
            scope.live.fetch_sub(size, Relaxed);
        }
    }
}
