//! The CPU's kernels at sizes where they split their work into blocks and share it among threads.
//!
//! Each result must have the same bits with any number of threads, and must agree with a plainer
//! way of computing it in `f64`.

use std::sync::atomic::{AtomicUsize, Ordering};

use ebbtide::parity::{Lowered, Tolerance, check};
use ebbtide::{
    Activation, AttentionOptions, Context, ConvOptions, Cpu, DType, Fused, PoolOptions, Result,
    Tensor, Var, grad,
};
use ebbtide_tests::{Test, assert_refused, tests};

pub fn tests() -> Vec<Test> {
    tests![
        products => Cpu,
        convolutions => Cpu,
        pooling => Cpu,
        attention => Cpu,
        attention_in_bf16 => Cpu,
        rows_and_channels => Cpu,
        log_softmax_of_short_rows => Cpu,
        reductions => Cpu,
        short_rows => Cpu,
        an_output_larger_than_the_caches => Cpu,
        callers_share_the_helpers => Cpu,
        the_thread_count_is_checked => Cpu,
    ]
}

type Function<'a, const N: usize> = &'a dyn Fn(&[Tensor; N]) -> Result<Tensor>;

pub fn threads(count: usize) -> Result<Context> {
    Ok(Context::new(Cpu::with_threads(count)?).as_any())
}

/// The function's value, then its gradients under weights that differ from element to element.
fn evaluate<const N: usize>(
    (cx, dtype): (&Context, DType),
    shapes: [&[usize]; N],
    function: Function<'_, N>,
) -> Result<Vec<Tensor>> {
    cx.seed(3);
    let draw = |shape: &[usize]| Tensor::uniform(shape, -1.0, 1.0, DType::F32, cx)?.cast(dtype);
    let vars = shapes.map(|shape| Var::new(draw(shape).unwrap()));
    let value = function(&vars.each_ref().map(Var::value))?;
    let weights = draw(value.shape())?;
    let (_, grads) = grad(|| (function(&vars.each_ref().map(Var::get))? * &weights)?.sum(..))?;
    Ok([value].into_iter().chain(vars.iter().map(|var| grads.get(var).unwrap().clone())).collect())
}

/// Checks `function` against `plain` with every optional kernel lowered.
fn agree<const N: usize>(
    shapes: [&[usize]; N],
    function: Function<'_, N>,
    plain: Function<'_, N>,
) -> Result<()> {
    let lowered = Context::new(Lowered::new(Cpu::new()?)).as_any();
    let expected = evaluate((&lowered, DType::F64), shapes, plain)?;
    let alone = evaluate((&threads(1)?, DType::F32), shapes, function)?;
    let shared = evaluate((&threads(5)?, DType::F32), shapes, function)?;
    for (index, ((alone, shared), expected)) in alone.iter().zip(&shared).zip(&expected).enumerate()
    {
        let fail = |error| panic!("result {index} for {shapes:?}: {error}");
        check(shared, alone, Tolerance::EXACT).unwrap_or_else(fail);
        check(alone, &expected.cast(DType::F32)?, Tolerance::default()).unwrap_or_else(fail);
    }
    Ok(())
}

pub fn agree_with_lowered<const N: usize>(shapes: [&[usize]; N], f: Function<'_, N>) -> Result<()> {
    agree(shapes, f, f)
}

fn products(_: &Context) -> Result<()> {
    let sizes = [
        [55, 261, 70],
        [7, 40, 530],
        [301, 9, 33],
        [1, 700, 203],
        [3, 90, 2100],
        [1, 40_000, 2],
        [900, 70, 1],
        [260, 530, 19],
        [1, 300, 700],
    ];
    for [m, k, n] in sizes {
        let plain = |a: &Tensor, b: &Tensor| (a.unsqueeze(2)? * b)?.sum(1);
        agree([&[m, k], &[k, n]], &|[a, b]| a.matmul(b), &|[a, b]| plain(a, b))?;
        let product = |[a, b]: &[Tensor; 2]| a.t()?.matmul(&b.t()?);
        agree([&[k, m], &[n, k]], &product, &|[a, b]| plain(&a.t()?, &b.t()?))?;
    }
    agree_with_lowered([&[50, 300], &[270, 300], &[270], &[50, 270]], &|[x, w, bias, residual]| {
        x.linear_fused(
            w,
            Fused::new().bias(bias).residual(residual).activation(Activation::GeluTanh),
        )
    })
}

fn convolutions(_: &Context) -> Result<()> {
    let padded = ConvOptions::new().padding(1);
    let cases = [
        // Winograd: several bands across, several images in a band, several slabs and panels.
        ([1, 17, 7, 135], [19, 17, 3, 3], padded),
        ([9, 18, 7, 5], [70, 18, 3, 3], padded.padding([0, 2])),
        ([1, 131, 12, 12], [133, 131, 3, 3], padded),
        // Plain sums: several slabs, bands and parts of the batch.
        ([3, 35, 41, 38], [13, 35, 3, 3], padded.stride(2)),
        ([5, 6, 19, 21], [10, 3, 2, 5], padded.groups(2)),
        ([3, 270, 19, 19], [9, 270, 1, 1], ConvOptions::new()),
        // Depthwise.
        ([2, 12, 30, 37], [12, 1, 3, 3], padded.groups(12)),
        ([2, 5, 33, 45], [10, 1, 5, 3], padded.groups(5).stride(2).dilation([1, 3])),
    ];
    for (x, w, options) in cases {
        agree_with_lowered([&x, &w, &w[..1]], &|[x, w, bias]| x.conv2d(w, Some(bias), options))?;
    }
    Ok(())
}

fn pooling(_: &Context) -> Result<()> {
    let overlapping = PoolOptions::new(3).stride(2).padding(1);
    for options in [overlapping, overlapping.ceil_mode(true), PoolOptions::new(9).stride(5)] {
        agree_with_lowered([&[2, 9, 38, 54]], &|[x]| x.max_pool2d(options))?;
        agree_with_lowered([&[2, 9, 38, 54]], &|[x]| x.avg_pool2d(options))?;
    }
    Ok(())
}

fn attention(_: &Context) -> Result<()> {
    for (queries, keys) in [(150, 210), (70, 70), (2, 900)] {
        let shapes: [&[usize]; 3] = [&[2, 4, queries, 24], &[2, 2, keys, 24], &[2, 2, keys, 70]];
        agree_with_lowered(shapes, &|[q, k, v]| {
            q.attention(k, v, AttentionOptions::new().causal_after(keys - queries))
        })?;
    }
    // One thread takes this key head whole, in bands of queries, and five share it in two passes.
    let shapes: [&[usize]; 3] = [&[1, 3, 341, 9], &[1, 1, 400, 9], &[1, 1, 400, 17]];
    agree_with_lowered(shapes, &|[q, k, v]| {
        q.attention(k, v, AttentionOptions::new().causal_after(20).dropout(0.1))
    })?;
    // Scores this large have their sums taken again. In eighths they are exact in either dtype.
    agree_with_lowered(shapes, &|[q, k, v]| {
        let eighths = |x: &Tensor| x.add(x.mul(8.0)?.round()?.div(8.0)?.sub(x)?.detach());
        let mask = Tensor::full([1], 1024.0, q.dtype(), q.context())?;
        eighths(q)?.attention(&eighths(k)?, v, AttentionOptions::new().scale(1.0).mask(&mask))
    })
}

/// Dot products take terms in pairs, so every length here is odd in some case.
fn attention_in_bf16(_: &Context) -> Result<()> {
    let cases = [([131, 197], [9, 17], 0.1), ([64, 96], [64, 64], 0.0), ([341, 401], [24, 1], 0.0)];
    for ([queries, keys], [depth, width], dropout) in cases {
        let shapes: [&[usize]; 3] =
            [&[1, 3, queries, depth], &[1, 1, keys, depth], &[1, 1, keys, width]];
        let attend = |inputs: &[Tensor; 3], dtype: DType| {
            let [q, k, v] = inputs.each_ref().map(|x| x.cast(DType::BF16)?.cast(dtype));
            let options = AttentionOptions::new().causal_after(keys - queries).dropout(dropout);
            q?.attention(&k?, &v?, options)?.cast(DType::BF16)
        };
        let results =
            |count, dtype| evaluate((&threads(count)?, DType::BF16), shapes, &|x| attend(x, dtype));
        let (expected, alone) = (results(1, DType::F32)?, results(1, DType::BF16)?);
        for ((shared, alone), expected) in
            results(5, DType::BF16)?.iter().zip(&alone).zip(&expected)
        {
            check(shared, alone, Tolerance::EXACT)?;
            check(alone, expected, Tolerance::default())?;
        }
    }
    Ok(())
}

fn rows_and_channels(_: &Context) -> Result<()> {
    agree_with_lowered([&[30, 4500]], &|[x]| x.softmax(-1))?;
    agree_with_lowered([&[30, 4500]], &|[x]| x.log_softmax(-1))?;
    agree_with_lowered([&[300, 301], &[301], &[301]], &|[x, weight, bias]| {
        x.layer_norm(Some(weight), Some(bias), 1e-5)
    })?;
    for shape in [[6, 30, 13, 15], [90, 30, 3, 2]] {
        agree_with_lowered([&shape, &[30], &[30]], &|[x, weight, bias]| {
            Ok(x.batch_norm_train(Some(weight), Some(bias), 1e-5)?.0)
        })?;
    }
    Ok(())
}

/// Many such rows are turned into columns.
fn log_softmax_of_short_rows(cx: &Context) -> Result<()> {
    for shape in [[17, 2], [2100, 14], [333, 40]] {
        agree_with_lowered([&shape], &|[x]| x.log_softmax(-1))?;
    }
    let (low, half) = (f32::NEG_INFINITY, 0.5f32.ln());
    let rows = [
        ([1030.0, 1000.0, low], [-(-30f32).exp(), -30.0, low]),
        ([7.0, low, 7.0], [half, low, half]),
        ([1.0, f32::NAN, 2.0], [f32::NAN; 3]),
        ([1.0, f32::INFINITY, 2.0], [f32::NAN; 3]),
        ([low; 3], [f32::NAN; 3]),
    ];
    let x = Tensor::from_slice(&rows.map(|row| row.0).as_flattened().repeat(20), [100, 3], cx)?;
    let expected = rows.iter().flat_map(|row| row.1).cycle();
    for (actual, expected) in x.log_softmax(-1)?.to_vec::<f32>()?.into_iter().zip(expected) {
        let agrees = match expected.is_finite() {
            true => (actual / expected - 1.0).abs() < 1e-6,
            false => actual == expected || actual.is_nan() && expected.is_nan(),
        };
        assert!(agrees, "{actual} is not {expected}");
    }
    Ok(())
}

fn reductions(_: &Context) -> Result<()> {
    let (alone, shared) = (threads(1)?, threads(5)?);
    for [kept, reduced] in
        [[1, 300_001], [3, 70_001], [40, 5000], [5000, 70], [2100, 70], [60_000, 3], [7001, 19]]
    {
        let whole = Tensor::randint([kept, reduced], 0, 1000, DType::I32, &shared)?;
        let values = whole.to_vec::<i32>()?;
        let sums: Vec<i32> = values.chunks(reduced).map(|row| row.iter().sum()).collect();
        let first_largest =
            |row: &[i32]| (0..reduced).rev().max_by_key(|&i| row[i]).unwrap() as i32;
        let positions: Vec<i32> = values.chunks(reduced).map(first_largest).collect();
        for (whole, axis) in [(whole.t()?.contiguous()?, 0), (whole, 1)] {
            assert_eq!(whole.sum(axis)?.to_vec::<i32>()?, sums);
            assert_eq!(whole.argmax(axis)?.to_vec::<i32>()?, positions);
            let floats = (whole.cast(DType::F32)? * 0.1)?;
            check(&floats.sum(axis)?, &floats.to(&alone)?.sum(axis)?, Tolerance::EXACT)?;
        }
    }
    Ok(())
}

/// Rows of a few elements are moved down their columns, and a broadcast row is loaded only once.
fn short_rows(cx: &Context) -> Result<()> {
    for [rows, cols] in [[20_001, 2], [3001, 7], [1001, 40], [5, 700]] {
        let x = Tensor::randint([rows, cols], -999, 999, DType::I32, cx)?;
        let picks = Tensor::randint([rows], 0, 5, DType::I32, cx)?;
        let (values, chosen) = (x.to_vec::<i32>()?, picks.to_vec::<i32>()?);
        let row = |index: i32| &values[index as usize * cols..][..cols];

        let less_last = values.iter().zip(row(rows as i32 - 1).iter().cycle()).map(|(a, b)| a - b);
        assert_eq!((&x - x.slice(-1)?)?.to_vec::<i32>()?, Vec::from_iter(less_last));
        let selected: Vec<i32> = chosen.iter().flat_map(|&pick| row(pick)).copied().collect();
        assert_eq!(x.index_select(0, &picks)?.to_vec::<i32>()?, selected);
        let mut sums = vec![0; 5 * cols];
        for (index, value) in values.iter().enumerate() {
            sums[chosen[index / cols] as usize * cols + index % cols] += value;
        }
        let added = Tensor::zeros([5, cols], DType::I32, cx)?.index_add(0, &picks, &x)?;
        assert_eq!(added.to_vec::<i32>()?, sums);
    }
    Ok(())
}

fn an_output_larger_than_the_caches(cx: &Context) -> Result<()> {
    for (rows, cols) in [(2048, 4100), (2049, 4099)] {
        let x =
            Tensor::arange(0, (rows * cols) as i64, 1, DType::I32, cx)?.reshape([rows, cols])?;
        let y = (x.t()? + 1)?;
        for (row, col) in [(0, 0), (cols - 1, rows - 1), (4000, 77), (65, 2040)] {
            assert_eq!(y.slice((row, col))?.item::<i32>()?, col * cols + row + 1);
        }
        assert_eq!((y.t()? - &x)?.eq(1)?.all(..)?.to_vec::<bool>()?, [true]);
    }
    Ok(())
}

fn callers_share_the_helpers(_: &Context) -> Result<()> {
    let x = Tensor::randn([96, 512], DType::F32, &threads(3)?)?;
    let work = || x.matmul(&x.t()?)?.softmax(-1)?.to_vec::<f32>();
    let (expected, matches) = (work()?, AtomicUsize::new(0));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let same = (0..25).filter(|_| work().unwrap() == expected).count();
                matches.fetch_add(same, Ordering::Relaxed);
            });
        }
    });
    assert_eq!(matches.into_inner(), 100);
    Ok(())
}

fn the_thread_count_is_checked(_: &Context) -> Result<()> {
    assert_eq!(Cpu::with_threads(3)?.threads(), 3);
    for count in [0, Cpu::MAX_THREADS + 1, usize::MAX] {
        assert_refused(Cpu::with_threads(count), &["1 to 1024 threads"]);
    }
    Ok(())
}
