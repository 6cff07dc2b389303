//! The CPU's convolution, pooling and batch norm on seeded random shapes in every float dtype.
//!
//! Each result must have the same bits with any number of threads, and must agree with the lowered
//! operation on the same values in `f64`.

use ebbtide::parity::{Lowered, Tolerance, check};
use ebbtide::{
    Activation, Context, ConvOptions, Cpu, DType, Fused, PoolOptions, Result, Tensor, Var, grad,
};
use ebbtide_tests::{Test, tests};

pub fn tests() -> Vec<Test> {
    tests![
        any_convolution => Cpu,
        winograd_convolutions => Cpu,
        narrow_groups => Cpu,
        wide_depthwise_planes => Cpu,
        windows_of_one_pixel => Cpu,
        any_pooling => Cpu,
        batch_norms => Cpu,
        an_infinity_stays_in_its_windows => Cpu,
        scratch_does_not_follow_the_batch => Cpu,
    ]
}

const DTYPES: [DType; 4] = [DType::F32, DType::BF16, DType::F16, DType::F64];

type Function<'a> = &'a dyn Fn(&[Tensor]) -> Result<Tensor>;

struct Rig {
    random: fastrand::Rng,
    lowered: Context,
    alone: Context,
    shared: Context,
}

impl Rig {
    fn new(seed: u64) -> Result<Self> {
        Ok(Self {
            random: fastrand::Rng::with_seed(seed),
            lowered: Context::new(Lowered::new(Cpu::with_threads(1)?)).as_any(),
            alone: Context::new(Cpu::with_threads(1)?).as_any(),
            shared: Context::new(Cpu::with_threads(3)?).as_any(),
        })
    }

    /// Small numbers are the likeliest.
    fn lengths<const N: usize>(&mut self, least: usize, most: usize) -> [usize; N] {
        [(); N].map(|()| {
            let most = self.random.usize(least..=most);
            self.random.usize(least..=most)
        })
    }

    fn draw(&self, shapes: &[&[usize]], dtype: DType) -> Result<Vec<Tensor>> {
        let draw = |shape: &&[usize]| {
            Tensor::uniform(shape, -1.0, 1.0, DType::F32, &self.alone)?.cast(dtype)
        };
        shapes.iter().map(draw).collect()
    }

    /// Checks the function's value and its gradients.
    fn agree(&self, what: &str, inputs: &[Tensor], function: Function<'_>) -> Result<()> {
        let dtype = inputs[0].dtype();
        let dy = self.draw(&[function(inputs)?.shape()], dtype)?.remove(0);
        let evaluate = |cx: &Context, dtype| -> Result<Vec<Tensor>> {
            let place = |tensor: &Tensor| tensor.to(cx)?.cast(dtype);
            let (inputs, dy) = (inputs.iter().map(place).collect::<Result<Vec<_>>>()?, place(&dy)?);
            let vars = Vec::from_iter(inputs.iter().cloned().map(Var::new));
            let loss = || (function(&Vec::from_iter(vars.iter().map(Var::get)))? * &dy)?.sum(..);
            let (_, grads) = grad(loss)?;
            let grads = vars.iter().map(|var| grads.get(var).unwrap().clone());
            Ok([function(&inputs)?].into_iter().chain(grads).collect())
        };
        let (alone, shared) = (evaluate(&self.alone, dtype)?, evaluate(&self.shared, dtype)?);
        for (index, expected) in evaluate(&self.lowered, DType::F64)?.iter().enumerate() {
            let fail = |error| panic!("result {index} of {what} in {dtype}: {error}");
            check(&shared[index], &alone[index], Tolerance::EXACT).unwrap_or_else(fail);
            check(&alone[index], &expected.cast(dtype)?, Tolerance::default()).unwrap_or_else(fail);
        }
        Ok(())
    }

    fn convolve(&self, [x, w]: [[usize; 4]; 2], options: ConvOptions, dtype: DType) -> Result<()> {
        let inputs = self.draw(&[&x, &w], dtype)?;
        let what = format!("{x:?} by {w:?}, {options:?}");
        self.agree(&what, &inputs, &|t| t[0].conv2d(&t[1], None, options))
    }

    /// A window's size and settings, and a plane that it fits.
    fn window(&mut self, most: usize) -> ([usize; 2], ConvOptions, [usize; 2]) {
        let ranges = [(1, 7), (1, 4), (1, 3), (0, 4), (1, most)];
        let [size, stride, dilation, padding, slack] =
            ranges.map(|(least, most)| self.lengths::<2>(least, most));
        let plane = [0, 1].map(|axis| {
            ((size[axis] - 1) * dilation[axis]).saturating_sub(2 * padding[axis]) + slack[axis]
        });
        (size, ConvOptions::new().stride(stride).padding(padding).dilation(dilation), plane)
    }
}

fn any_convolution(_: &Context) -> Result<()> {
    let mut rig = Rig::new(1)?;
    for &dtype in DTYPES.iter().cycle().take(48) {
        let ([kh, kw], options, [h, w]) = rig.window(40);
        let ([images, groups], [inputs, outputs]) = (rig.lengths(1, 3), rig.lengths(1, 70));
        let shapes = [[images, groups * inputs, h, w], [groups * outputs, inputs, kh, kw]];
        rig.convolve(shapes, options.groups(groups), dtype)?;
    }
    for dtype in [DType::F32, DType::BF16] {
        // Rows that are cut into bands, and a window of more taps than one sum in registers takes.
        let padded = ConvOptions::new().padding([0, 2]);
        rig.convolve([[2, 3, 1, 9001], [17, 3, 1, 5]], padded, dtype)?;
        rig.convolve([[1, 3, 1, 1400], [2, 3, 1, 1201]], padded, dtype)?;
        // Enough outputs for the weight's gradient to transpose each of several bands.
        rig.convolve([[5, 33, 23, 26], [131, 33, 3, 3]], padded.stride(2), dtype)?;
    }
    Ok(())
}

fn winograd_convolutions(_: &Context) -> Result<()> {
    let mut rig = Rig::new(2)?;
    for &dtype in DTYPES[..3].iter().cycle().take(12) {
        let ([images], [h, w]) = (rig.lengths(1, 6), rig.lengths(4, 30));
        let ([inputs, outputs], padding) = (rig.lengths(16, 100), rig.lengths::<2>(0, 2));
        let options = ConvOptions::new().padding(padding);
        let shapes = [[images, inputs, h, w], [outputs, inputs, 3, 3]];
        rig.convolve(shapes, options, dtype)?;

        let y = [images, outputs, h + 2 * padding[0] - 2, w + 2 * padding[1] - 2];
        let inputs = rig.draw(&[&shapes[0], &shapes[1], &[outputs], &y], dtype)?;
        let fused = |t: &[Tensor]| {
            let fused = Fused::new().bias(&t[2]).residual(&t[3]).activation(Activation::Relu);
            t[0].conv2d_fused(&t[1], options, fused)
        };
        let wide = inputs.iter().map(|tensor| tensor.to(&rig.lowered)?.cast(DType::F64));
        let expected = fused(&wide.collect::<Result<Vec<_>>>()?)?.cast(dtype)?;
        check(&fused(&inputs)?, &expected, Tolerance::default())?;
    }
    Ok(())
}

/// Depthwise and the like, where a task takes many groups.
fn narrow_groups(_: &Context) -> Result<()> {
    let mut rig = Rig::new(3)?;
    for &dtype in DTYPES.iter().cycle().take(24) {
        let ([kh, kw], options, [h, w]) = rig.window(30);
        let ([images, inputs, outputs], [groups]) = (rig.lengths(1, 3), rig.lengths(2, 60));
        let shapes = [[images, groups * inputs, h, w], [groups * outputs, inputs, kh, kw]];
        rig.convolve(shapes, options.groups(groups), dtype)?;
        let shapes = [[images, groups, h, w], [groups, 1, kh, kw]];
        rig.convolve(shapes, options.groups(groups), dtype)?;
        rig.convolve(shapes, options.groups(groups).stride(1), dtype)?;
    }
    for plane in [[50, 61], [2, 1100]] {
        let options = ConvOptions::new().padding(1).groups(19);
        rig.convolve([[2, 19, plane[0], plane[1]], [19, 1, 3, 3]], options, DType::F16)?;
    }
    Ok(())
}

/// Planes of whole vectors are read in place, unless their channels would collide in the caches.
fn windows_of_one_pixel(_: &Context) -> Result<()> {
    let rig = Rig::new(7)?;
    let cases = [
        ([1, 600, 4, 20], 7, 1),
        ([3, 12, 28, 28], 20, 4),
        ([2, 70, 48, 33], 9, 1),
        ([2, 5, 16, 32], 3, 1),
    ];
    for (shape, outputs, groups) in cases {
        for dtype in [DType::F32, DType::F64] {
            let inputs = rig.draw(&[&shape, &[outputs, shape[1] / groups, 1, 1]], dtype)?;
            rig.agree(&format!("{shape:?}"), &inputs, &|t| {
                t[0].conv2d(&t[1], None, ConvOptions::new().groups(groups))
            })?;
        }
    }
    Ok(())
}

fn wide_depthwise_planes(_: &Context) -> Result<()> {
    let rig = Rig::new(8)?;
    let cases = [
        ([2, 3, 19, 24], 3, 1),
        ([1, 9, 8, 57], 3, 2),
        ([1, 2, 21, 37], 5, 0),
        ([2, 1, 9, 33], 7, 3),
        ([1, 2, 3, 20], 3, 4),
    ];
    for (shape @ [_, channels, ..], size, padding) in cases {
        let inputs = rig.draw(&[&shape, &[channels, 1, size, size], &[channels]], DType::F32)?;
        let options = ConvOptions::new().padding(padding).groups(channels);
        // The last of these is not applied in registers, and neither is a residual.
        for activation in [Activation::Identity, Activation::Relu, Activation::Silu] {
            rig.agree(&format!("{shape:?} under {size}, {activation:?}"), &inputs, &|t| {
                let fused = Fused::new().bias(&t[2]).activation(activation);
                let y = t[0].conv2d_fused(&t[1], options, fused)?;
                t[0].conv2d_fused(&t[1], options, Fused::new().residual(&y))
            })?;
        }
    }
    Ok(())
}

fn any_pooling(_: &Context) -> Result<()> {
    let mut rig = Rig::new(4)?;
    for &dtype in DTYPES.iter().cycle().take(32) {
        let [size, stride, slack] =
            [(1, 12), (1, 4), (0, 120)].map(|(least, most)| rig.lengths::<2>(least, most));
        let padding = size.map(|len| rig.random.usize(..=len / 2));
        let options = PoolOptions::new(size).stride(stride).padding(padding);
        let options = options.ceil_mode(rig.random.bool()).count_include_pad(rig.random.bool());
        let shape = [2, 3, size[0] + slack[0], size[1] + slack[1]];
        let (inputs, what) = (rig.draw(&[&shape], dtype)?, format!("{shape:?}, {options:?}"));
        rig.agree(&what, &inputs, &|t| t[0].max_pool2d(options))?;
        rig.agree(&what, &inputs, &|t| t[0].avg_pool2d(options))?;
    }
    Ok(())
}

/// Short planes in one piece and in several, and planes of several pieces.
fn batch_norms(_: &Context) -> Result<()> {
    let rig = Rig::new(5)?;
    for dtype in DTYPES {
        for shape in [[7, 5, 3, 3], [83, 3, 10, 10], [2, 3, 70, 61]] {
            let inputs = rig.draw(&[&shape, &shape[1..2], &shape[1..2]], dtype)?;
            rig.agree(&format!("{shape:?}"), &inputs, &|t| {
                Ok(t[0].batch_norm_train(Some(&t[1]), Some(&t[2]), 1e-5)?.0)
            })?;
        }
    }
    Ok(())
}

/// The weight's gradient also multiplies pixels that a tap never reads, by zeros.
fn an_infinity_stays_in_its_windows(_: &Context) -> Result<()> {
    let rig = Rig::new(6)?;
    for (dtype, size) in [(DType::F32, 3), (DType::F32, 5), (DType::BF16, 3), (DType::BF16, 5)] {
        let mut inputs = rig.draw(&[&[2, 17, 30, 60], &[16, 17, size, size]], dtype)?;
        let infinity = Tensor::full([1], f32::INFINITY, dtype, &rig.alone)?;
        inputs[0].slice_assign((1, 16, 9, 59..60), &infinity)?;
        let what = format!("a window of {size}");
        rig.agree(&what, &inputs, &|t| t[0].conv2d(&t[1], None, ConvOptions::new()))?;
    }
    Ok(())
}

/// Halves are not widened whole, and no input is unfolded whole.
fn scratch_does_not_follow_the_batch(_: &Context) -> Result<()> {
    let rig = Rig::new(7)?;
    let options = ConvOptions::new().padding(1);
    let inputs = rig.draw(&[&[32, 16, 64, 64], &[16, 16, 3, 3], &[16]], DType::BF16)?;
    let [x, w, gain] = [0, 1, 2].map(|index| &inputs[index]);
    let functions: [&dyn Fn() -> Result<Tensor>; 5] = [
        &|| x.conv2d(w, None, options),
        &|| x.conv2d(w, None, options.stride(2)),
        &|| x.conv_transpose2d(w, None, options.dilation(2)),
        &|| x.max_pool2d(PoolOptions::new(3).stride(2)),
        &|| Ok(x.batch_norm_train(Some(gain), Some(gain), 1e-5)?.0),
    ];
    let memory = rig.alone.memory();
    for (index, function) in functions.into_iter().enumerate() {
        memory.reset_peak();
        let _result = function()?;
        let scratch = memory.stats().peak_live - memory.stats().live;
        assert!(
            scratch < 1 << 20,
            "function {index} took {scratch} bytes beside an input of 4 MiB"
        );
    }
    Ok(())
}
