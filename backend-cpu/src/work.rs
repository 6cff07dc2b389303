//! What a kernel works with besides its operands: threads, and scratch from the pool.

use bytemuck::{Pod, cast_slice_mut};

use crate::operands::{Operands, Shared};
use crate::simd::LINE;
use crate::team::Team;

/// Simple steps, such as an element added, that are worth handing to another thread.
pub(crate) const GRAIN: usize = 1 << 14;

/// How one kernel runs on operands of given shapes. It decides its order of summation from those
/// alone, so the number of threads changes the speed and the scratch but never the result.
pub(crate) trait Routine {
    fn needs(&self) -> Needs;

    fn run(&self, operands: &Operands<'_>, shared: Arena<'_>, crew: &mut Crew<'_>);
}

/// The threads and scratch bytes that a kernel can use.
#[derive(Clone, Copy, Default)]
pub(crate) struct Needs {
    /// The most threads worth having.
    pub(crate) seats: usize,
    pub(crate) per_seat: usize,
    pub(crate) shared: usize,
}

impl Needs {
    /// No scratch, and threads for so many simple steps.
    #[inline]
    pub(crate) fn for_steps(steps: usize) -> Self {
        Self { seats: steps.div_ceil(2 * GRAIN), ..Self::default() }
    }

    /// Also pieces of these lengths for each thread.
    #[inline]
    pub(crate) fn per_seat<E>(self, lens: &[usize]) -> Self {
        Self { per_seat: self.per_seat.saturating_add(room::<E>(lens)), ..self }
    }

    /// Also pieces of these lengths for all threads together.
    #[inline]
    pub(crate) fn shared<E>(self, lens: &[usize]) -> Self {
        Self { shared: self.shared.saturating_add(room::<E>(lens)), ..self }
    }

    /// Enough for this or `other`.
    pub(crate) fn or(self, other: Self) -> Self {
        let (seats, per_seat) = (self.seats.max(other.seats), self.per_seat.max(other.per_seat));
        Self { seats, per_seat, shared: self.shared.max(other.shared) }
    }

    /// With no more seats than that.
    #[inline]
    pub(crate) fn at_most(self, seats: usize) -> Self {
        Self { seats: self.seats.min(seats).max(1), ..self }
    }

    #[inline]
    pub(crate) fn bytes(self) -> usize {
        self.shared.saturating_add(self.seats.saturating_mul(self.per_seat))
    }
}

#[inline]
fn room<E>(lens: &[usize]) -> usize {
    let lines = lens.iter().map(|len| len.saturating_mul(size_of::<E>()).div_ceil(LINE));
    lines.fold(0, usize::saturating_add).saturating_mul(LINE)
}

/// Scratch to be cut into the pieces that [`Needs`] listed. They start on cache lines and hold
/// garbage.
pub(crate) struct Arena<'a>(&'a mut [u8]);

impl<'a> Arena<'a> {
    /// The same scratch, which is whole again afterwards.
    pub(crate) fn lend(&mut self) -> Arena<'_> {
        Arena(self.0)
    }

    /// Its first bytes, which are whole cache lines, as scratch of their own.
    pub(crate) fn split_off(&mut self, bytes: usize) -> Self {
        Self(self.0.split_off_mut(..bytes).expect("the routine asked for it"))
    }

    pub(crate) fn take<E: Pod, const N: usize>(&mut self, lens: [usize; N]) -> [&'a mut [E]; N] {
        lens.map(|len| {
            let piece =
                self.0.split_off_mut(..room::<E>(&[len])).expect("the routine asked for it");
            if len == 0 { &mut [] } else { cast_slice_mut(&mut piece[..len * size_of::<E>()]) }
        })
    }
}

/// The threads of one launch, each with its own scratch.
pub(crate) struct Crew<'a> {
    team: &'a Team,
    needs: Needs,
    scratch: &'a mut [u8],
}

impl<'a> Crew<'a> {
    /// Divides `scratch` into the shared part and the threads' parts.
    #[inline]
    pub(crate) fn new(team: &'a Team, needs: Needs, scratch: &'a mut [u8]) -> (Arena<'a>, Self) {
        let (shared, scratch) = scratch.split_at_mut(needs.shared);
        (Arena(shared), Self { team, needs, scratch })
    }

    /// The most threads that work at once.
    #[inline]
    pub(crate) fn seats(&self) -> usize {
        self.needs.seats
    }

    /// Calls `work(task, scratch)` once for each task, in any order and at the same time.
    pub(crate) fn run(&mut self, tasks: usize, work: &(dyn Fn(usize, Arena<'_>) + Sync)) {
        let (scratch, len) = (Shared::new(self.scratch), self.needs.per_seat);
        self.team.run(tasks, self.needs.seats, &|task, seat| {
            // SAFETY: calls that run at the same time have different seats.
            work(task, Arena(unsafe { scratch.part(seat * len, len) }));
        });
    }

    /// Calls `work(items, scratch)` on ranges that cover `0..count`, for items of `steps` each.
    pub(crate) fn split(
        &mut self,
        count: usize,
        steps: usize,
        work: &(dyn Fn(std::ops::Range<usize>, Arena<'_>) + Sync),
    ) {
        // Few and long ranges suit the prefetcher; several for each thread even out delays.
        let len = (GRAIN / steps.max(1)).max(count.div_ceil(16 * self.needs.seats)).max(1);
        let tasks = match count.div_ceil(len) {
            few @ ..2 => few,
            tasks => tasks.next_multiple_of(self.needs.seats.min(tasks)).min(count),
        };
        self.run(tasks, &|task, arena| work(part(task, tasks, count), arena));
    }
}

/// Visits some of `count` tasks, each with the one after it. That is so even for the last of them, since
/// a thread tends to be given the following range too.
#[inline]
pub(crate) fn with_next<T>(
    tasks: std::ops::Range<usize>,
    count: usize,
    task: impl Fn(usize) -> T,
    mut visit: impl FnMut(T, Option<&T>),
) {
    let mut all = (tasks.start..count).map(task).peekable();
    for _ in tasks {
        let Some(task) = all.next() else { return };
        visit(task, all.peek());
    }
}

/// The `index`-th piece when `0..total` is cut into pieces of `len`.
#[inline]
pub(crate) fn piece(index: usize, len: usize, total: usize) -> std::ops::Range<usize> {
    index * len..total.min((index + 1) * len)
}

/// `range` cut into pieces of `len`.
#[inline]
pub(crate) fn pieces(
    range: std::ops::Range<usize>,
    len: usize,
) -> impl Iterator<Item = std::ops::Range<usize>> {
    let end = range.end;
    range.step_by(len).map(move |start| start..end.min(start + len))
}

/// The `index`-th of `count` parts of `0..total`, whose lengths differ by at most one.
pub(crate) fn part(index: usize, count: usize, total: usize) -> std::ops::Range<usize> {
    let edge = |index: usize| total / count * index + index.min(total % count);
    edge(index)..edge(index + 1)
}

/// The length of the fewest even pieces of `total` that are no longer than `most`, or than 1.
pub(crate) fn even(total: usize, most: usize) -> usize {
    total.div_ceil(total.div_ceil(most.max(1)))
}

/// An operand's shape, whose rank its kernel fixes.
pub(crate) fn dims<const N: usize>(operand: &ebbtide_core::device::Operand) -> [usize; N] {
    operand.layout.shape().try_into().expect("the kernel fixes the rank")
}
