//! What a reduction reads: an operand, or the output of a map, made as it is needed.

use super::runs::Runs;
use crate::map::Inlined;
use crate::number::Number;
use crate::operands::Source;

#[derive(Clone, Copy)]
pub(super) enum Terms<'a> {
    Stored(Source<'a>),
    /// It is read only in runs of adjacent elements.
    Mapped(&'a Inlined<'a>),
}

impl<'a> Terms<'a> {
    /// Those values, which a view gave.
    #[inline]
    pub(super) fn runs<T>(self, values: &[T]) -> Runs<'_, T> {
        let start = values.as_ptr().cast();
        let in_place = matches!(self, Self::Stored(x) if x.bytes.as_ptr_range().contains(&start));
        Runs { values, in_place }
    }

    /// As [`Source::view_every`].
    pub(super) fn view_every<T: Number>(
        self,
        (start, step): (usize, isize),
        len: usize,
        buffer: &'a mut [T],
    ) -> &'a [T] {
        match self {
            Self::Stored(x) => x.view_every((start, step), len, buffer),
            Self::Mapped(_) => self.view_rows((start, [0, step]), [1, len], buffer).0,
        }
    }

    /// As [`Source::view_rows`].
    #[inline]
    pub(super) fn view_rows<T: Number>(
        self,
        (start, strides): (usize, [isize; 2]),
        [rows, cols]: [usize; 2],
        buffer: &'a mut [T],
    ) -> (&'a [T], [usize; 2]) {
        let map = match self {
            Self::Stored(x) => return x.view_rows((start, strides), [rows, cols], buffer),
            Self::Mapped(map) => map,
        };
        assert_eq!(strides[1], 1);
        let rows = if strides[0] == cols as isize { rows.min(buffer.len() / cols) } else { 1 };
        map.compute(start, &mut buffer[..rows * cols]);
        (&buffer[..rows * cols], [cols, rows])
    }
}
