//! Room for the short lists that every launch makes.

use std::convert::Infallible;
use std::mem::MaybeUninit;

/// Holds up to `N` values in place, and more on the heap. Unlike a `SmallVec` it learns the length
/// first, so it decides between the two once and not at each push and read.
pub(crate) struct List<T, const N: usize = 6> {
    near: [MaybeUninit<T>; N],
    far: Vec<T>,
}

impl<T: Copy, const N: usize> List<T, N> {
    #[inline(always)]
    pub fn new() -> Self {
        Self { near: [const { MaybeUninit::uninit() }; N], far: Vec::new() }
    }

    /// The values that `make` gives for `0..len`, or its first error.
    #[inline(always)]
    pub fn try_fill<E>(
        &mut self,
        len: usize,
        mut make: impl FnMut(usize) -> Result<T, E>,
    ) -> Result<&mut [T], E> {
        let places = self.near.get_mut(..len).unwrap_or_else(|| {
            self.far.reserve(len);
            &mut self.far.spare_capacity_mut()[..len]
        });
        for (index, place) in places.iter_mut().enumerate() {
            place.write(make(index)?);
        }
        // SAFETY: each was just written.
        Ok(unsafe { places.assume_init_mut() })
    }

    #[inline(always)]
    pub fn fill(&mut self, len: usize, mut make: impl FnMut(usize) -> T) -> &mut [T] {
        let Ok(values) = self.try_fill(len, |index| Ok::<_, Infallible>(make(index)));
        values
    }
}

#[cfg(test)]
mod tests {
    use super::List;

    #[test]
    fn it_holds_any_number_and_stops_at_an_error() {
        let mut list = List::<usize, 2>::new();
        for len in [0, 2, 3, 40, 1] {
            assert_eq!(list.fill(len, |index| 3 * index), Vec::from_iter((0..len).map(|i| 3 * i)));
        }
        assert_eq!(
            list.try_fill(5, |index| if index < 3 { Ok(index) } else { Err(index) }),
            Err(3)
        );
    }
}
