//! Maps, reductions, rows, scans and sorts, on the shapes and views where they change their method.

use ebbtide::{Context, CrossEntropyOptions, DType, Result, Tensor, step};
use ebbtide_tests::{Test, tests};

use crate::cpu_kernels::{agree_with_lowered, threads};

pub fn tests() -> Vec<Test> {
    tests![
        rows_of_every_length => Cpu,
        rows_of_halves => Cpu,
        groups_of_channels => Cpu,
        streamed_rows_have_the_same_bits => Cpu,
        transposes_of_every_element_size => Cpu,
        short_rows_of_every_element_size => Cpu,
        a_row_sums_as_it_does_alone => Cpu,
        reductions_of_views => Cpu,
        extremes_find_a_nan_anywhere => Cpu,
        a_fused_map_has_the_bits_of_its_steps => Cpu,
        one_operation_on_broadcast_rows => Cpu,
        short_scans_and_sorts => Cpu,
        a_sum_of_rounded_products => Cpu,
        long_scans => Cpu,
        long_sorts => Cpu,
        the_top_of_many_short_lanes => Cpu,
    ]
}

fn assert_same(actual: &Tensor, expected: &Tensor) -> Result<()> {
    assert_eq!(actual.shape(), expected.shape());
    assert!(actual.eq(expected)?.all(..)?.item::<bool>()?, "{:?} differs", actual.shape());
    Ok(())
}

fn rows_of_every_length(_: &Context) -> Result<()> {
    for shape @ [rows, len] in [[131, 7], [1100, 32], [70, 81], [3, 4097], [2, 40_001]] {
        agree_with_lowered([&shape], &|[x]| x.softmax(-1))?;
        agree_with_lowered([&shape], &|[x]| x.log_softmax(-1))?;
        agree_with_lowered([&shape, &[len]], &|[x, weight]| x.rms_norm(Some(weight), 1e-5))?;
        agree_with_lowered([&shape, &[len], &[len]], &|[x, weight, bias]| {
            x.layer_norm(Some(weight), Some(bias), 1e-5)
        })?;
        agree_with_lowered([&shape], &|[x]| {
            let targets = Tensor::arange(0, rows as i64, 1, DType::I32, x.context())?;
            let options = CrossEntropyOptions::new().label_smoothing(0.1);
            x.cross_entropy(&(targets * 5)?.remainder(len as i32)?, options)
        })?;
    }
    Ok(())
}

/// They are computed in `f32` and rounded once.
fn rows_of_halves(_: &Context) -> Result<()> {
    let cx = threads(3)?;
    for shape @ [_, len] in [[301, 33], [5, 9001], [1, 40_001]] {
        let x = Tensor::randn(shape, DType::BF16, &cx)?;
        let weight = Tensor::randn([len], DType::BF16, &cx)?;
        let (wide, wide_weight) = (x.cast(DType::F32)?, weight.cast(DType::F32)?);
        assert_same(&x.softmax(-1)?, &wide.softmax(-1)?.cast(DType::BF16)?)?;
        let expected = wide.layer_norm(Some(&wide_weight), None, 1e-5)?.cast(DType::BF16)?;
        assert_same(&x.layer_norm(Some(&weight), None, 1e-5)?, &expected)?;
    }
    Ok(())
}

/// An output of 32 MiB passes the caches of any machine that can, and one under 2 MiB never does.
fn streamed_rows_have_the_same_bits(cx: &Context) -> Result<()> {
    // Only rows of whole cache lines go there straight from registers.
    for (shape @ [rows, len], dtype) in
        [([410, 1031], DType::F32), ([410, 1024], DType::F32), ([53, 4088], DType::F64)]
    {
        let few = Tensor::randn(shape, dtype, cx)?;
        let repeat = |x: &Tensor| x.broadcast_to([20, rows, len]);
        let (many, row) = (repeat(&few)?.contiguous()?, few.slice(0)?);
        assert_same(&many.softmax(-1)?, &repeat(&few.softmax(-1)?)?)?;
        assert_same(&many.rms_norm(None, 1e-5)?, &repeat(&few.rms_norm(None, 1e-5)?)?)?;
        let chain = |x| Tensor::map([x, &row], |[x, row]| (x + row).tanh());
        assert_same(&chain(&many)?, &repeat(&chain(&few)?)?)?;
    }
    Ok(())
}

/// Unrecorded, a group norm is one kernel.
fn groups_of_channels(cx: &Context) -> Result<()> {
    for shape @ [_, channels, _] in [[40, 3, 17], [5, 12, 81], [2, 6, 3001], [1, 3, 40_001]] {
        agree_with_lowered([&shape, &[channels], &[channels]], &|[x, weight, bias]| {
            x.group_norm(3, Some(weight), Some(bias), 1e-5)
        })?;
    }
    let [few, weight] = [&[1, 8, 4096][..], &[8]].map(|shape| Tensor::randn(shape, DType::F32, cx));
    let (few, weight) = (few?, weight?);
    let repeat = |x: &Tensor| x.broadcast_to([256, 8, 4096]);
    let norm = |x: &Tensor| x.group_norm(2, Some(&weight), None, 1e-5);
    assert_same(&norm(&repeat(&few)?)?, &repeat(&norm(&few)?)?)
}

fn transposes_of_every_element_size(cx: &Context) -> Result<()> {
    const SIDES: [usize; 10] = [2, 3, 4, 7, 8, 12, 19, 33, 50, 131];
    for (rows, cols) in SIDES.into_iter().flat_map(|rows| SIDES.map(|cols| (rows, cols))) {
        let values = Vec::from_iter((0..rows * cols).map(|at| (at % 251) as i32));
        let turned = (0..rows * cols).map(|at| values[at % rows * cols + at / rows]);
        let (x, turned) = (Tensor::from_slice(&values, [rows, cols], cx)?, Vec::from_iter(turned));
        for dtype in [DType::U8, DType::BF16, DType::F32, DType::F64] {
            let copy = x.cast(dtype)?.t()?.copy()?;
            assert_eq!(copy.cast(DType::I32)?.to_vec::<i32>()?, turned, "{dtype} {rows}x{cols}");
        }
    }
    Ok(())
}

fn short_rows_of_every_element_size(cx: &Context) -> Result<()> {
    for cols in [2, 3, 5, 8, 9, 17, 33, 70] {
        let value = |row: usize, col: usize| ((row * 73 + col) % 251) as i32;
        let table = |value: &dyn Fn(usize, usize) -> i32, cols: usize| {
            Vec::from_iter((0..90 * cols).map(|at| value(at / cols, at % cols)))
        };
        let x = Tensor::from_slice(&table(&value, 73), [90, 73], cx)?;
        for dtype in [DType::U8, DType::BF16, DType::F32, DType::F64] {
            let (x, read) = (x.cast(dtype)?, |x: Tensor| x.cast(DType::I32)?.to_vec::<i32>());
            let narrowed = x.narrow(1, 1, cols)?.copy()?;
            assert_eq!(read(narrowed)?, table(&|row, col| value(row, col + 1), cols));
            let repeated = x.narrow(1, 2, 1)?.broadcast_to([90, cols])?.copy()?;
            assert_eq!(read(repeated)?, table(&|row, _| value(row, 2), cols));
        }
    }
    Ok(())
}

fn extremes_find_a_nan_anywhere(cx: &Context) -> Result<()> {
    for (len, dtype) in [(37, DType::F32), (150, DType::F32), (75, DType::F64), (40, DType::BF16)] {
        let positions = Tensor::arange(0, len, 1, DType::I32, cx)?;
        let diagonal = positions.unsqueeze(1)?.eq(&positions)?;
        let x = Tensor::uniform([len as usize; 2], -1.0, 1.0, dtype, cx)?;
        let with = |value: f64| x.masked_fill(&diagonal, value);
        let (nan, high, low) = (with(f64::NAN)?, with(f64::INFINITY)?, with(-2.0)?);
        for found in [nan.argmax(1)?, nan.argmin(1)?, high.argmax(1)?, low.argmin(1)?] {
            assert_same(&found, &positions)?;
        }
        for holds in [nan.min(1)?.isnan()?, high.max(1)?.isinf()?, low.min(1)?.eq(-2.0)?] {
            assert!(holds.all(..)?.item::<bool>()?, "{dtype} rows of {len}");
        }
    }
    Ok(())
}

fn a_row_sums_as_it_does_alone(cx: &Context) -> Result<()> {
    for (dtype, len) in [(DType::F32, 256), (DType::F32, 2077), (DType::F64, 301)] {
        let x = Tensor::uniform([23, len + 3], -1.0, 1.0, dtype, cx)?.narrow(1, 3, len)?;
        let sums = x.sum(1)?;
        for row in 0..23 {
            assert_same(&sums.narrow(0, row, 1)?, &x.narrow(0, row, 1)?.sum(1)?)?;
        }
    }
    Ok(())
}

fn reductions_of_views(_: &Context) -> Result<()> {
    // These sums are exact in any order.
    let x = Tensor::randint([37, 5, 19, 70], -99, 99, DType::I32, &threads(3)?)?;
    [DType::I32, DType::F32, DType::BF16].into_iter().try_for_each(|to| reduce_views(&x.cast(to)?))
}

fn reduce_views(x: &Tensor) -> Result<()> {
    let views = [
        x.permute([3, 2, 1, 0])?,
        x.permute([1, 3, 0, 2])?.flip(1)?,
        x.slice((.., .., 1..18, 3..60))?,
        x.slice((step(.., 2), .., .., step(.., 3)))?,
        x.slice((.., 0..1, .., ..))?.broadcast_to([37, 4, 19, 70])?,
    ];
    for view in views {
        for chosen in 1..16 {
            let (axes, kept): (Vec<usize>, _) = (0..4).partition(|axis| chosen >> axis & 1 == 1);
            let terms: usize = axes.iter().map(|&axis| view.shape()[axis]).product();
            let rows = view.permute(&[kept, axes.clone()].concat()[..])?;
            let rows = rows.reshape([view.numel() / terms, terms])?.copy()?;
            let flat = |y: Tensor| y.reshape([y.numel()]);
            assert_same(&flat(view.sum(&axes[..])?)?, &rows.sum(1)?)?;
            assert_same(&flat(view.min(&axes[..])?)?, &rows.min(1)?)?;
            assert_same(&flat(view.argmax(&axes[..])?)?, &rows.argmax(1)?)?;
        }
    }
    Ok(())
}

fn a_fused_map_has_the_bits_of_its_steps(_: &Context) -> Result<()> {
    let cx = threads(3)?;
    for dtype in [DType::F32, DType::F64] {
        for [rows, cols] in [[1, 5], [9, 13], [3001, 3], [67, 301], [3, 9001]] {
            let draw = |shape| Tensor::uniform(shape, 0.1, 3.0, dtype, &cx);
            let (a, row) = (draw([cols, rows])?.t()?, draw([1, cols])?);
            let column = draw([rows, 1])?;
            let fused = Tensor::map_many([&a, &row, &column], |[a, row, column]| {
                let sum = a * row.exp() + column;
                [sum.log().tanh(), (sum.sin().erf() + 1.5).pow(column), sum]
            })?;
            let flat = |x: &Tensor| x.broadcast_to([rows, cols])?.copy()?.reshape([rows * cols]);
            let (a, row, column) = (flat(&a)?, flat(&row)?, flat(&column)?);
            let sum = ((a * row.exp()?)? + &column)?;
            let steps = [sum.log()?.tanh()?, (sum.sin()?.erf()? + 1.5)?.pow(&column)?, sum];
            for (fused, steps) in fused.iter().zip(&steps) {
                assert_same(&flat(fused)?, steps)?;
            }
        }
    }
    Ok(())
}

fn one_operation_on_broadcast_rows(cx: &Context) -> Result<()> {
    type Case = (fn(&Tensor, &Tensor) -> Result<Tensor>, fn(f64, f64) -> f64);
    let cases: [Case; 6] = [
        (|a, b| a + b, |a, b| a + b),
        (|a, b| a - b, |a, b| a - b),
        (|a, b| a * b, |a, b| a * b),
        (|a, b| a / b, |a, b| a / b),
        (|a, b| a.minimum(b), |a, b| if b.is_nan() || b < a { b } else { a }),
        (|a, b| a.maximum(b), |a, b| if b.is_nan() || b > a { b } else { a }),
    ];
    for (dtype, cols) in [(DType::F32, 67), (DType::F32, 131), (DType::F32, 601), (DType::F64, 133)]
    {
        let shape = [3, 23, cols];
        // Powers of two, so that every result is exact.
        let draw = |shape: [usize; 3]| {
            let powers = Tensor::randint(shape, -1, 7, DType::I32, cx)?;
            let values = Tensor::map([&powers], |[n]| {
                ebbtide::Expr::from(1).bitwise_left_shift(n.maximum(0)).cast(dtype)
            })?;
            values.masked_fill(powers.lt(0)?, f64::NAN)
        };
        let read = |x: &Tensor| x.broadcast_to(shape)?.cast(DType::F64)?.to_vec::<f64>();
        let x = draw([3, 23, cols + 5])?.narrow(2, 3, cols)?;
        for other in [shape, [1, 1, cols], [3, 23, 1], [3, 1, 1], [1, 1, 1]] {
            let other = draw(other)?;
            for ([a, b], (ours, exact)) in [[&x, &other], [&other, &x]]
                .into_iter()
                .flat_map(|pair| cases.map(|case| (pair, case)))
            {
                let expected = read(a)?.into_iter().zip(read(b)?).map(|(a, b)| exact(a, b));
                let same = |(a, b): (f64, f64)| a == b || a.is_nan() && b.is_nan();
                assert!(read(&ours(a, b)?)?.into_iter().zip(expected).all(same), "{a:?}, {b:?}");
            }
        }
    }
    Ok(())
}

/// The map runs inside the sum, and only its output is narrow.
fn a_sum_of_rounded_products(cx: &Context) -> Result<()> {
    let [a, b] = [(); 2].map(|()| Tensor::randn([20_000], DType::F32, cx).unwrap());
    let sum = || (&a * &b)?.cast(DType::BF16)?.sum(..);
    assert_same(&cx.deferred(sum)?, &sum()?)
}

fn short_scans_and_sorts(cx: &Context) -> Result<()> {
    for len in [2, 7, 8, 9, 24, 25, 32, 33, 48, 49, 64, 65] {
        let whole = Tensor::randint([301, len], -9, 9, DType::I32, cx)?;
        let (values, mut order) = (whole.to_vec::<i32>()?, Vec::new());
        for row in values.chunks(len) {
            let mut positions = Vec::from_iter(0..len as i32);
            positions.sort_by_key(|&at| row[at as usize]);
            order.extend(positions);
        }
        for dtype in [DType::F32, DType::F64, DType::F16] {
            let x = whole.cast(dtype)?;
            assert_eq!(x.argsort(1, false)?.to_vec::<i32>()?, order, "{dtype} rows of {len}");
            assert_same(&x.cumsum(1)?, &whole.cumsum(1)?.cast(dtype)?)?;
        }
    }
    Ok(())
}

fn long_scans(_: &Context) -> Result<()> {
    let (alone, shared) = (threads(1)?, threads(5)?);
    for shape @ [_, len, inner] in [[1, 200_001, 1], [2, 30_001, 3], [1, 150, 1100], [900, 9, 2]] {
        let whole = Tensor::randint(shape, -99, 99, DType::I32, &shared)?;
        let mut sums = whole.to_vec::<i32>()?;
        for lanes in sums.chunks_mut(len * inner) {
            (inner..lanes.len()).for_each(|at| lanes[at] += lanes[at - inner]);
        }
        assert_eq!(whole.cumsum(1)?.to_vec::<i32>()?, sums);
        let floats = (whole.cast(DType::F64)? * 0.1)?;
        assert_same(&floats.cumsum(1)?, &floats.to(&alone)?.cumsum(1)?.to(&shared)?)?;
    }
    Ok(())
}

fn long_sorts(_: &Context) -> Result<()> {
    let cx = threads(5)?;
    for (rows, len, distinct) in [(1, 40_001, 1_000_000), (2, 20_001, 3), (1, 9001, 1)] {
        let whole = Tensor::randint([rows, len], -distinct, distinct, DType::I32, &cx)?;
        let values = whole.to_vec::<i32>()?;
        for sign in [1, -1] {
            let sorted = |row: &[i32]| {
                let mut order = Vec::from_iter(0..len as i32);
                order.sort_by_key(|&at| sign * row[at as usize]);
                order
            };
            let order = Vec::from_iter(values.chunks(len).flat_map(sorted));
            let order = Tensor::from_slice(&order, [rows, len], &cx)?;
            for dtype in [DType::I32, DType::I64, DType::F32, DType::F64] {
                assert_same(&whole.cast(dtype)?.argsort(1, sign < 0)?, &order)?;
            }
        }
    }
    Ok(())
}

fn the_top_of_many_short_lanes(cx: &Context) -> Result<()> {
    let x = Tensor::randint([131, 2003], 0, 60, DType::I32, cx)?;
    let order = x.argsort(0, true)?;
    [1, 3, 8].into_iter().try_for_each(|k| assert_same(&x.topk(k, 0)?.1, &order.narrow(0, 0, k)?))
}
