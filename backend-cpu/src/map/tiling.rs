//! The shape of a map's tiles.
//!
//! A tile is a block of the last two axes and one other. Short rows are so taken many at a time, and a
//! transposed operand is read in whole cache lines.

use crate::operands::Operands;

/// The axes of a tile's layers, rows and columns, and its length along each. A shape of lower rank has
/// its first axis several times, with a length of 1 for all but the last.
pub(super) type Tiling = ([usize; 3], [usize; 3]);

/// The axis along which some operand is dense in place of the last.
pub(super) fn transposed_axis(shape: &[usize], operands: &Operands<'_>) -> Option<usize> {
    let last = shape.len() - 1;
    operands.inputs().iter().chain(operands.outputs()).find_map(|bound| {
        let strides = bound.operand.layout.strides();
        let dense = (0..last).find(|&axis| strides[axis] == 1 && shape[axis] > 1);
        dense.filter(|_| strides[last].abs() > 1)
    })
}

/// The axes of a tile whose layers lie along `outer`, if there is such an axis, and their whole lengths.
fn whole(shape: &[usize], outer: Option<usize>) -> Tiling {
    let last = shape.len() - 1;
    let axes = [outer, last.checked_sub(1), Some(last)];
    (axes.map(|axis| axis.unwrap_or(0)), axes.map(|axis| axis.map_or(1, |axis| shape[axis])))
}

/// A tile that follows the order of memory, with at most `capacity` elements.
pub(super) fn strip(shape: &[usize], capacity: usize) -> Tiling {
    let outers = 0..shape.len().saturating_sub(2);
    // The next axis keeps memory in order, unless it makes for tiny tiles.
    let is_tiny = shape.iter().rev().take(3).product::<usize>() < 128;
    let outer = if is_tiny { outers.max_by_key(|&axis| shape[axis]) } else { outers.last() };
    let (axes, [layers, rows, cols]) = whole(shape, outer);
    let cols = cols.min(capacity);
    let rows = rows.min(capacity / cols);
    (axes, [layers.min(capacity / (rows * cols)), rows, cols])
}

/// A tile that has about `across` elements or more along `axis`, and at most `capacity` in all.
pub(super) fn square(shape: &[usize], axis: usize, [across, capacity]: [usize; 2]) -> Tiling {
    let take = |len: usize, most: usize| match most {
        _ if len <= most => len,
        ..16 => most.max(1),
        // Whole cache lines of floats.
        _ => most - most % 16,
    };
    let along = capacity / across.min(shape[axis]);
    if axis + 2 == shape.len() {
        let (axes, [layers, rows, cols]) = whole(shape, axis.checked_sub(1));
        let cols = take(cols, along);
        let rows = take(rows, capacity / cols);
        return (axes, [layers.min(capacity / (rows * cols)), rows, cols]);
    }
    let (axes, [layers, rows, cols]) = whole(shape, Some(axis));
    let cols = take(cols, along);
    let rows = rows.min(along / cols).max(1);
    (axes, [take(layers, capacity / (rows * cols)), rows, cols])
}
