//! Hints to the caches: what to load early, and what not to keep.

use std::sync::LazyLock;

use super::{Isa, vectorized};

/// Bytes in a cache line.
pub(crate) const LINE: usize = 64;

/// Starts to load the cache line at any address, valid or not.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    load_into(Cache::L1, address.cast());
}

enum Cache {
    L1,
    L2,
}

#[inline(always)]
fn load_into(cache: Cache, address: *const i8) {
    cfg_select! {
        target_arch = "x86_64" => {
            use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
            // SAFETY: a prefetch never faults, and SSE is part of x86-64.
            unsafe {
                match cache {
                    Cache::L1 => _mm_prefetch::<_MM_HINT_T0>(address),
                    Cache::L2 => _mm_prefetch::<_MM_HINT_T1>(address),
                }
            }
        }
        _ => { let _ = (cache, address); }
    }
}

/// Starts to load `bytes` bytes from any address.
#[inline(always)]
pub(crate) fn prefetch_bytes<T>(address: *const T, bytes: usize) {
    for line in 0..bytes.div_ceil(LINE) {
        prefetch(address.wrapping_byte_add(LINE * line));
    }
}

/// Lines of a matrix that are needed next, and are loaded into L2 a few cache lines at a time.
#[derive(Clone, Copy, Default)]
pub(crate) struct Upcoming {
    line: usize,
    lines: usize,
    /// Bytes in a line, from one line to the next, and of this line that were asked for.
    len: usize,
    stride: usize,
    done: usize,
    /// Cache lines in a step.
    pace: usize,
}

impl Upcoming {
    /// So many lines of `len` bytes from any address, valid or not.
    pub(crate) fn new(start: *const u8, [lines, len]: [usize; 2], stride: usize) -> Self {
        Self { line: start.addr(), lines, len, stride, ..Self::default() }
    }

    /// Spread evenly over so many steps.
    pub(crate) fn over(self, steps: usize) -> Self {
        Self { pace: (self.lines * (self.len.div_ceil(LINE) + 1)).div_ceil(steps), ..self }
    }

    #[inline(always)]
    pub(crate) fn step(&mut self) {
        let mut left = self.pace;
        while left > 0 && self.lines > 0 {
            let start = self.line.wrapping_add(self.done) & !(LINE - 1);
            let rest = self.line.wrapping_add(self.len).wrapping_sub(start).div_ceil(LINE);
            let count = rest.min(left);
            for index in 0..count {
                load_into(
                    Cache::L2,
                    std::ptr::without_provenance(start.wrapping_add(index * LINE)),
                );
            }
            (self.done, left) =
                (start.wrapping_add(count * LINE).wrapping_sub(self.line), left - count.max(1));
            if count == rest {
                (self.line, self.done) = (self.line.wrapping_add(self.stride), 0);
                self.lines -= 1;
            }
        }
    }
}

/// Whether an output of so many bytes had best be written past the caches: with its inputs, it
/// would fill the largest before its reader came.
#[inline]
pub(crate) fn is_past_caches(bytes: usize) -> bool {
    // A virtual machine reports all of a cache that it shares with others, so believe only so much.
    const LIMITS: [usize; 2] = [2 << 20, 32 << 20];
    // With an input of its size that is three quarters, and a cache loses lines before it is full.
    static SHARE: LazyLock<Option<usize>> = LazyLock::new(|| Some(largest_cache()? / 8 * 3));
    bytes >= LIMITS[0] && SHARE.is_some_and(|share| bytes >= share.min(LIMITS[1]))
}

/// In bytes, on a processor whose caches [`stream`] can pass.
fn largest_cache() -> Option<usize> {
    cfg_select! {
        target_arch = "x86_64" => {
            let caches = raw_cpuid::CpuId::new().get_cache_parameters()?;
            let lines = |cache: &raw_cpuid::CacheParameter| {
                cache.sets() * cache.associativity() * cache.physical_line_partitions()
            };
            caches.map(|cache| lines(&cache) * cache.coherency_line_size()).max()
        }
        _ => None,
    }
}

/// Bytes that [`stream`] writes between two steps of what is upcoming.
const BURST: usize = 4 * LINE;

/// How many steps [`stream`] takes over so many bytes.
pub(crate) fn stream_steps(bytes: usize) -> usize {
    bytes / BURST
}

/// Copies packed rows of `len` bytes to rows that lie `stride` apart, past the caches. That saves
/// reading the lines that are overwritten.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`] of each row, and [`fence`] is called before they are used.
#[inline(never)]
pub(crate) unsafe fn stream(
    from: *const u8,
    (to, stride): (*mut u8, isize),
    [rows, len]: [usize; 2],
    upcoming: &mut [Upcoming],
) {
    let mut written = 0;
    vectorized!(|simd| for row in 0..rows {
        // SAFETY: the caller's promise.
        unsafe {
            let (from, to) = (from.add(row * len), to.offset(row as isize * stride));
            // A line that is written in part goes through the cache, where the rest of it will come.
            let start = (to.addr().wrapping_neg() % LINE).min(len);
            let end = len - (len - start) % LINE;
            for at in (start..end).step_by(LINE) {
                stream_line(simd, from.add(at), to.add(at));
                written += LINE;
                if written % BURST == 0 {
                    upcoming.iter_mut().for_each(Upcoming::step);
                }
            }
            for (at, count) in [(0, start), (end, len - end)].into_iter().filter(|part| part.1 > 0)
            {
                to.add(at).copy_from_nonoverlapping(from.add(at), count);
            }
        }
    })
}

/// # Safety
/// As for [`stream`] of one line, and `to` starts one.
#[inline(always)]
unsafe fn stream_line<S: Isa>(simd: S, from: *const u8, to: *mut u8) {
    let len = size_of::<S::f32s>();
    for at in (0..LINE / len).map(|index| index * len) {
        // SAFETY: the caller's promise.
        unsafe { simd.stream(from.add(at), to.add(at), len) };
    }
}

/// Completes this thread's calls of [`stream`].
#[inline]
pub(crate) fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
