//! Inputs that tensor libraries are known to get wrong, each with its right answer.
//!
//! Views are in `operations`, and fused gradients in `conformance`.

use ebbtide::io::Npy;
use ebbtide::parity::{self, Lowered, Tolerance};
use ebbtide::{
    AttentionOptions, Context, DType, Element, Error, Result, Tensor, Var, bf16, f16, grad,
    grad_with, step,
};
use ebbtide_tests::{Backend, Test, tests};

const NAN: f32 = f32::NAN;

pub fn tests() -> Vec<Test> {
    tests![
        tanh_saturates_and_is_exact_near_zero,
        gelu_is_right_far_from_zero,
        pow_follows_c,
        nan_is_kept,
        argmax_takes_the_first_of_a_tie,
        topk_of_long_lanes_is_the_start_of_their_sort,
        many_planes_pool_as_each_does_alone,
        empty_operands_give_zeros_or_nothing,
        reductions_over_an_empty_axis,
        halves_accumulate_in_f32,
        long_sums_are_exact,
        variance_ignores_a_large_mean,
        a_fully_masked_row_gives_zeros,
        integer_edges_have_one_result,
        casts_to_integers_saturate,
        a_double_is_rounded_once_to_a_half,
        the_last_of_many_elements_is_right,
        counts_past_32_bits_are_right_or_refused,
        offsets_past_32_bits_are_right_or_refused,
        a_bad_index_is_an_error_and_harms_nothing,
        a_million_equal_indices_add_up,
        fused_gradients_equal_unfused_ones,
        extreme_arguments_are_right_or_refused,
    ]
}

/// Floats must be close, each by its own size, and the rest equal.
#[track_caller]
fn assert_is<T: Element>(actual: &Tensor, expected: &[T]) {
    let expected = Tensor::from_slice(expected, actual.shape(), actual.context()).unwrap();
    if let Err(error) = parity::check(actual, &expected, Tolerance::default().at_scale(0.0)) {
        panic!("{error}\n{actual}");
    }
}

fn tanh_saturates_and_is_exact_near_zero(cx: &Context) -> Result<()> {
    let y = Tensor::new([44.0f32, 100.0, -100.0, 1e-5], cx)?.tanh()?;
    assert_eq!(y.to_vec::<f32>()?[..3], [1.0, 1.0, -1.0]);
    assert_is(&y, &[1.0f32, 1.0, -1.0, 1e-5]);
    Ok(())
}

fn gelu_is_right_far_from_zero(cx: &Context) -> Result<()> {
    let x = Tensor::new([20.625f32, -13.24], cx)?;
    for y in [x.gelu()?, x.gelu_tanh()?] {
        let y = y.to_vec::<f32>()?;
        assert!(y[0] == 20.625 && y[1].abs() < 1e-12, "{y:?}");
    }
    Ok(())
}

fn pow_follows_c(cx: &Context) -> Result<()> {
    let (bases, exponents) = ([-2.0f32, -2.0, -4.0, 0.0, 1.0], [2.0f32, 3.0, 1.5, 0.0, NAN]);
    let expected = [4.0, -8.0, NAN, 1.0, 1.0];
    assert_is(&Tensor::new(bases, cx)?.pow(Tensor::new(exponents, cx)?)?, &expected);
    for ((base, exponent), expected) in bases.into_iter().zip(exponents).zip(expected) {
        assert_is(&Tensor::new(base, cx)?.pow(exponent)?, &[expected]);
    }
    Ok(())
}

fn nan_is_kept(cx: &Context) -> Result<()> {
    let (x, y) = (Tensor::new([NAN, 1.0], cx)?, Tensor::new([1.0, NAN], cx)?);
    assert_is(&x.maximum(&y)?, &[NAN, NAN]);
    assert_is(&x.minimum(&y)?, &[NAN, NAN]);
    assert_is(&x.relu()?, &[NAN, 1.0]);
    assert_is(&x.clamp(-0.5, 0.5)?, &[NAN, 0.5]);
    assert_is(&x.ne(1)?, &[true, false]);
    for values in [x, y] {
        assert_is(&values.max(..)?, &[NAN]);
        assert_is(&values.min(..)?, &[NAN]);
    }
    Ok(())
}

fn argmax_takes_the_first_of_a_tie(cx: &Context) -> Result<()> {
    assert_is(&Tensor::new([2.0f32, 3.0, 0.0, 3.0, 3.0], cx)?.argmax(..)?, &[1]);
    let mut values = vec![0.0f32; 200_000];
    for at in [255, 256, 70_000, 199_999] {
        values[at] = 3.0;
    }
    assert_is(&Tensor::new(values, cx)?.argmax(..)?, &[255]);
    Ok(())
}

fn topk_of_long_lanes_is_the_start_of_their_sort(cx: &Context) -> Result<()> {
    let lane = |seed: usize| {
        (0..1031).map(move |i| match (i * 7919 + seed) % 331 {
            0 if seed == 1 => NAN,
            _ if i == 1030 && seed == 2 => 1e9,
            // Few values, so that ties cross the blocks that `topk` sifts.
            value => (value % 97) as f32,
        })
    };
    let x = Tensor::from_slice(&Vec::from_iter((0..3).flat_map(lane)), [3, 1031], cx)?;
    for (x, axis, k) in [(x.clone(), 1, 1), (x.t()?, 0, 7), (x, 1, 64)] {
        let expected = x.argsort(axis, true)?.narrow(axis, 0, k)?;
        assert_eq!(x.topk(k, axis)?.1.to_vec::<i32>()?, expected.to_vec::<i32>()?);
    }
    for k in [1, 3] {
        assert_eq!(Tensor::zeros([0, 2000], DType::F32, cx)?.topk(k, 1)?.0.shape(), [0, k]);
    }
    let zeros = Tensor::new([[-0.0f32, 0.0], [0.0, -0.0], [-1.0, 0.0]], cx)?;
    assert_eq!(zeros.topk(1, 1)?.1.to_vec::<i32>()?, [0, 0, 1]);
    Ok(())
}

/// With more planes than columns, adaptive pooling takes them side by side.
fn many_planes_pool_as_each_does_alone(cx: &Context) -> Result<()> {
    // Few values, so that maxima tie and the gradient shows which one won.
    let x = Var::new(Tensor::randint([2, 7, 9, 6], 0, 3, DType::I32, cx)?.cast(DType::F32)?);
    for (size, is_max) in
        [[4, 4], [3, 4], [2, 3], [11, 7]].into_iter().flat_map(|size| [(size, true), (size, false)])
    {
        let pool = |x: Tensor| match is_max {
            true => x.adaptive_max_pool2d(size),
            false => x.adaptive_avg_pool2d(size),
        };
        let apart = |x: Tensor| {
            let each = (0..7).map(|channel| pool(x.narrow(1, channel, 1)?));
            Tensor::cat(&each.collect::<Result<Vec<_>>>()?, 1)
        };
        let together = pool(x.value())?;
        assert!(together.is_contiguous());
        parity::check(&together, &apart(x.value())?, Tolerance::default())?;
        let weights = Tensor::rand(together.shape(), DType::F32, cx)?;
        let (_, found) = grad(|| (pool(x.get())? * &weights)?.sum(..))?;
        let (_, expected) = grad(|| (apart(x.get())? * &weights)?.sum(..))?;
        parity::check(found.get(&x).unwrap(), expected.get(&x).unwrap(), Tolerance::default())?;
    }
    Ok(())
}

fn empty_operands_give_zeros_or_nothing(cx: &Context) -> Result<()> {
    let ones = |shape: &[usize]| Tensor::ones(shape, DType::F32, cx);
    let product = ones(&[2, 0])?.matmul(&ones(&[0, 3])?)?;
    assert_eq!((product.shape(), product.to_vec::<f32>()?), (&[2, 3][..], vec![0.0; 6]));

    let empty = ones(&[2, 1, 0])?;
    for y in [empty.exp()?, (&empty + &empty)?, empty.gt(0)?, empty.cast(DType::U8)?] {
        assert_eq!(y.shape(), [2, 1, 0]);
        assert!(y.to_host()?.is_empty());
    }
    Ok(())
}

fn reductions_over_an_empty_axis(cx: &Context) -> Result<()> {
    let x = Tensor::ones([2, 0], DType::F32, cx)?;
    assert_is(&x.sum(1)?, &[0.0f32; 2]);
    assert_is(&x.prod(1)?, &[1.0f32; 2]);
    assert_is(&x.mean(1)?, &[NAN; 2]);
    for result in [x.max(1), x.min(1), x.argmax(1)] {
        assert!(result.unwrap_err().to_string().contains("empty"));
    }
    assert_eq!(x.max(0)?.shape(), [0]);
    Ok(())
}

fn halves_accumulate_in_f32(cx: &Context) -> Result<()> {
    for dtype in [DType::F16, DType::BF16] {
        let ones = Tensor::ones([4096], dtype, cx)?;
        for sum in [ones.sum(..)?, ones.matmul(&ones)?, ones.cumsum(0)?.select(0, -1)?] {
            assert_eq!(sum.cast(DType::F32)?.item::<f32>()?, 4096.0);
        }
    }
    let mean = Tensor::full([1024], 100, DType::F16, cx)?.mean(..)?;
    assert_eq!(mean.item::<f16>()?, f16::from_f32(100.0));
    Ok(())
}

fn long_sums_are_exact(cx: &Context) -> Result<()> {
    let ones = Tensor::ones([1 << 25], DType::F32, cx)?.contiguous()?;
    assert_eq!(ones.sum(..)?.item::<f32>()?, 33_554_432.0);
    Ok(())
}

fn variance_ignores_a_large_mean(cx: &Context) -> Result<()> {
    let x = Tensor::new([10_000.0f32, 10_001.0, 10_002.0], cx)?;
    assert_is(&x.var(..)?, &[1.0f32]);
    assert_is(&x.reshape([3, 1])?.batch_norm_train(None, None, 0.0)?.2, &[2.0f32 / 3.0]);
    let normal = Tensor::new([-1.5f32.sqrt(), 0.0, 1.5f32.sqrt()], cx)?;
    parity::check(&x.layer_norm(None, None, 0.0)?, &normal, Tolerance::default()).map(drop)
}

fn a_fully_masked_row_gives_zeros(cx: &Context) -> Result<()> {
    for cx in [cx, &Context::new(Lowered::new(cx.device().clone())).as_any()] {
        let visible = Tensor::new([[true, true], [false, false]], cx)?;
        let added = Tensor::new([[0.0, 0.0], [f32::NEG_INFINITY; 2]], cx)?;
        for mask in [visible, added] {
            let x = Tensor::rand([1, 1, 2, 4], DType::F32, cx)?;
            let vars = [(); 3].map(|()| Var::new(x.clone()));
            let (_, row, grads) = grad_with(|| {
                let [q, k, v] = vars.each_ref().map(Var::get);
                let row = q.attention(&k, &v, AttentionOptions::new().mask(&mask))?.select(2, 1)?;
                Ok((row.sum(..)?, row))
            })?;
            assert_eq!(row.to_vec::<f32>()?, [0.0; 4]);
            for var in &vars {
                assert_eq!(grads.get(var).unwrap().to_vec::<f32>()?, [0.0; 8]);
            }
        }
    }
    Ok(())
}

fn integer_edges_have_one_result(cx: &Context) -> Result<()> {
    let a = Tensor::new([7, -7, i32::MIN, i32::MAX], cx)?;
    let b = Tensor::new([0, 0, -1, 2], cx)?;
    assert_is(&(&a / &b)?, &[0, 0, i32::MIN, i32::MAX / 2]);
    assert_is(&a.floor_divide(&b)?, &[0, 0, i32::MIN, i32::MAX / 2]);
    assert_is(&(&a % &b)?, &[0, 0, 0, 1]);
    assert_is(&(&a + &b)?, &[7, -7, i32::MAX, i32::MIN + 1]);
    assert_is(&(&a * &b)?, &[0, 0, i32::MIN, -2]);
    assert_is(&a.abs()?, &[7, 7, i32::MIN, i32::MAX]);
    assert_is(&(&a << 32)?, &[0; 4]);
    assert_is(&(&a >> 32)?, &[0, -1, -1, 0]);
    assert_is(&(Tensor::new([200u8, 7], cx)? + 100)?, &[44u8, 107]);
    assert_is(&(Tensor::new(7u32, cx)? / 0)?, &[0u32]);
    Ok(())
}

fn casts_to_integers_saturate(cx: &Context) -> Result<()> {
    let x = Tensor::new([NAN, 1e20, -1e20, -1.9], cx)?;
    assert_is(&x.cast(DType::I32)?, &[0, i32::MAX, i32::MIN, -1]);
    assert_is(&x.cast(DType::U32)?, &[0, u32::MAX, 0, 0]);
    assert_is(&x.cast(DType::U8)?, &[0u8, 255, 0, 0]);
    assert_is(&x.cast(DType::Bool)?, &[true; 4]);
    if cx.info().dtypes.contains(&DType::I64) {
        assert_is(&x.cast(DType::I64)?, &[0, i64::MAX, i64::MIN, -1]);
    }
    Ok(())
}

fn a_double_is_rounded_once_to_a_half(cx: &Context) -> Result<()> {
    // A device without doubles still meets them in files.
    let (host, folder) = (ebbtide::open("cpu")?, tempfile::tempdir().unwrap());
    for (dtype, infinity) in [(DType::F16, 0x7c00), (DType::BF16, 0x7f80u16)] {
        let value = |bits: u16| match dtype {
            DType::F16 => f16::from_bits(bits).to_f64(),
            _ => bf16::from_bits(bits).to_f64(),
        };
        let mut cases = vec![(0.0, 0.0), (1e-300, 0.0), (1e300, f64::INFINITY)];
        // A GPU may flush an `f32` that is subnormal.
        let least = if dtype == DType::BF16 && cx.info().id != "cpu" { 0x80 } else { 0 };
        for bits in (least..infinity).step_by(61).chain([0x3bff, 0x3f7f, infinity - 1]) {
            let (low, high) = (value(bits), value(bits + 1));
            let gap = if high.is_finite() { high - low } else { low - value(bits - 1) };
            let tie = low + gap / 2.0;
            cases.extend([(low, low), (tie, if bits % 2 == 0 { low } else { high })]);
            for distance in [1e-15, 3e-8, 7e-8, 1.5e-7].map(|share| share * tie) {
                cases.extend([(tie - distance, low), (tie + distance, high)]);
            }
        }
        let (doubles, nearest): (Vec<f64>, Vec<f64>) =
            cases.into_iter().flat_map(|(x, y)| [(x, y), (-x, -y)]).unzip();
        let doubles = Tensor::from_slice(&doubles, [doubles.len()], &host)?;
        Npy::save(folder.path().join("x"), &doubles)?;
        let mut results = vec![Npy::open(folder.path().join("x"))?.load_as(dtype, cx)?];
        if cx.info().dtypes.contains(&DType::F64) {
            results.push(doubles.to(cx)?.cast(dtype)?);
            let x = Var::new(Tensor::new([1.0f64, 1.0 + 1e-9, 0.1], cx)?);
            let (_, grads) = grad(|| x.get().cast(dtype)?.sum(..))?;
            assert_is(grads.get(&x).unwrap(), &[1.0f64; 3]);
            assert!(Tensor::new([f64::NAN], cx)?.cast(dtype)?.isnan()?.item::<bool>()?);
        }
        for halves in results {
            let halves = halves.to(&host)?.cast(DType::F64)?.to_vec::<f64>()?;
            for (index, (half, nearest)) in halves.iter().zip(&nearest).enumerate() {
                assert_eq!(half.to_bits(), nearest.to_bits(), "{dtype} {index}: {half}, {nearest}");
            }
        }
    }
    Ok(())
}

fn the_last_of_many_elements_is_right(cx: &Context) -> Result<()> {
    let len = 65_536 * 256 + 3;
    let x = Tensor::arange(0, len, 1, DType::I32, cx)?;
    assert_is(&x.slice(-2..)?, &[len - 2, len - 1]);
    assert_is(&x.argmax(..)?, &[len - 1]);
    Ok(())
}

/// Broadcast views have such counts and take no memory. To compute over them would take minutes on a
/// software GPU, so this checks the views, and the calls whose `i32` results could not name a position.
fn counts_past_32_bits_are_right_or_refused(cx: &Context) -> Result<()> {
    for rows in [(1 << 30) + 1, (1 << 31) + 1] {
        let huge = Tensor::new([5u8, 7], cx)?.broadcast_to([rows, 2])?;
        assert_eq!(huge.numel(), 2 * rows);
        assert_is(&huge.narrow(0, rows - 1, 1)?.add(1)?, &[6u8, 8]);
        let line = huge.select(1, 1)?.unsqueeze(0)?.broadcast_to([2, rows])?.flatten(0, 1)?;
        for result in [huge.argmax(..), line.argsort(0, false), huge.nonzero()] {
            let error = result.unwrap_err();
            assert!(matches!(error, Error::TooLarge { .. }), "{error}");
            assert!(error.to_string().contains("2^31"), "{error}");
        }
    }
    let error = Tensor::rand([1 << 16, (1 << 16) + 1], DType::F16, cx).unwrap_err();
    assert!(matches!(error, Error::TooLarge { .. }) || error.is_out_of_memory(), "{error}");
    Ok(())
}

fn offsets_past_32_bits_are_right_or_refused(cx: &Context) -> Result<()> {
    // Each MiB holds its number modulo 251, so a position that wrapped reads something else.
    const MIB: usize = 1 << 20;
    let mut numbers = (0..251).cycle();
    let made = Tensor::from_chunks([4097 * MIB], DType::U8, cx, |chunk| {
        chunk.chunks_mut(MIB).zip(&mut numbers).for_each(|(bytes, number)| bytes.fill(number));
        Ok(())
    });
    let mut x = match made {
        Err(error) if error.is_out_of_memory() => return Ok(()),
        Err(Error::TooLarge { .. }) => return Ok(()),
        other => other?,
    };
    assert_is(&x.slice(step(.., 1 << 31))?.add(1)?, &[1u8, 41, 81]);
    assert_is(&x.slice(step(.., -(1 << 31)))?.sum(..)?, &[120]);
    let rows = x.reshape([4097, MIB])?.narrow(1, 0, 1)?;
    assert_is(&rows.index_select(0, &Tensor::new([4096, 2048], cx)?)?, &[80u8, 40]);
    drop(rows);
    x.slice_assign(-1, 255)?;
    assert_is(&x.slice(-2..)?, &[80u8, 255]);
    // A software GPU would take minutes to read it all.
    if !cx.info().software && !Backend::of(cx).is_simulated() {
        assert_is(&x.max(..)?, &[255u8]);
    }
    Ok(())
}

fn a_bad_index_is_an_error_and_harms_nothing(cx: &Context) -> Result<()> {
    let x = Tensor::new([10.0f32, 20.0, 30.0], cx)?;
    let good = || x.index_select(0, &Tensor::new([2, 0], cx)?)?.to_vec::<f32>();
    let mut bad = vec![Tensor::new([0, u32::MAX, 1], cx)?];
    for index in [3, -1, i32::MAX, i32::MIN] {
        let uploaded = Tensor::new([0, index, 1], cx)?;
        // The range of a computed index is not known on the host.
        bad.extend([(&uploaded * 1)?, uploaded]);
    }
    if cx.info().dtypes.contains(&DType::I64) {
        bad.push((Tensor::new([0, 1i64 << 32, 1], cx)? * 1)?);
    }
    std::thread::scope(|scope| {
        let other = scope.spawn(|| (0..20).map(|_| good()).collect::<Result<Vec<_>>>());
        for index in &bad {
            let results = [
                x.index_select(0, index),
                x.gather(0, index),
                x.scatter(0, index, &x),
                x.scatter_add(0, index, &x),
                x.index_add(0, index, &x),
                x.unsqueeze(1)?.embedding(index),
                index.one_hot(3, DType::F32),
                x.broadcast_to([3, 3])?.cross_entropy(index, Default::default()),
            ];
            for result in results {
                assert!(matches!(result, Err(Error::IndexOutOfRange { .. })), "{index} {result:?}");
            }
        }
        assert_eq!(other.join().unwrap()?, [[30.0, 10.0]; 20]);
        Ok::<_, Error>(())
    })?;
    assert_eq!(good()?, [30.0, 10.0]);
    Ok(())
}

/// A quadratic method would not finish.
fn a_million_equal_indices_add_up(cx: &Context) -> Result<()> {
    let index = Tensor::full([1_000_000], 1, DType::I32, cx)?;
    let values = Tensor::rand([1_000_000], DType::F32, cx)?;
    let scattered = || Tensor::zeros([3], DType::F32, cx)?.scatter_add(0, &index, &values);
    let sum: f64 = values.to_vec::<f32>()?.into_iter().map(f64::from).sum();
    let first = scattered()?;
    assert_is(&first, &[0.0, sum as f32, 0.0]);
    assert_eq!(first.to_vec::<f32>()?, scattered()?.to_vec::<f32>()?);
    Ok(())
}

fn fused_gradients_equal_unfused_ones(cx: &Context) -> Result<()> {
    type Function = fn(&Tensor) -> Result<Tensor>;
    fn softmax(x: &Tensor) -> Result<Tensor> {
        x.exp()? / x.exp()?.sum(-1)?.unsqueeze(-1)?
    }
    let pairs: [(Function, Function); 3] = [
        (|x| x.softmax(-1), softmax),
        (
            |x| x.layer_norm(None, None, 0.0),
            |x| (x - x.mean(-1)?.unsqueeze(-1)?)? / x.std_with(-1, 0)?.unsqueeze(-1)?,
        ),
        (
            |x| x.attention(x, x, AttentionOptions::new().scale(1.0)),
            |x| softmax(&x.matmul(&x.t()?)?)?.matmul(x),
        ),
    ];
    let x = Var::new(Tensor::rand([2, 5, 8], DType::F32, cx)?);
    let weights = Tensor::rand([2, 5, 8], DType::F32, cx)?;
    let gradient = |function: Function| -> Result<Tensor> {
        Ok(grad(|| (function(&x.get())? * &weights)?.sum(..))?.1.get(&x).unwrap().clone())
    };
    for (fused, unfused) in pairs {
        parity::check(&gradient(fused)?, &gradient(unfused)?, Tolerance::default().summing(40))?;
    }
    Ok(())
}

fn extreme_arguments_are_right_or_refused(cx: &Context) -> Result<()> {
    assert_eq!(Tensor::new([1e8f32], cx)?.lerp(1.0, 1.0)?.to_vec::<f32>()?, [1.0]);
    assert_eq!(Tensor::zeros([0; 8], DType::F32, cx)?.sum(Vec::<i32>::new())?.shape(), [0; 8]);

    let too_wide = Tensor::uniform([4], -6e4, 6e4, DType::F16, cx).unwrap_err();
    assert!(too_wide.to_string().contains("fits f16"), "{too_wide}");
    let long = Tensor::scalar(0, DType::F32, cx)?.broadcast_to([1 << 40])?;
    assert!(matches!(long.chunk(usize::MAX, 0), Err(Error::TooLarge { .. })));
    Ok(())
}
