//! Maps, gathers and scatters on seeded random views, against loops over the elements on the host.

use ebbtide::{Context, DType, Expr, Result, Slice, Tensor, step};
use ebbtide_tests::{Test, tests};
use fastrand::Rng;

use crate::cpu_kernels::threads;

pub fn tests() -> Vec<Test> {
    tests![chains_of_arithmetic => Cpu, a_scalar_on_either_side => Cpu, copies_between_views => Cpu, indexing => Cpu]
}

/// Of up to about 30,000 elements, with axes on both sides of a vector's length and of a tile's.
fn some_shape(rng: &mut Rng) -> Vec<usize> {
    let mut room = 30_000;
    let mut shape = Vec::from_iter((0..rng.usize(1..5)).map(|_| {
        let most = rng.choice([3, 9, 20, 70, 200, 1500, 30_000]).unwrap();
        let len = rng.usize(1..=most.min(room));
        room /= len;
        len
    }));
    rng.shuffle(&mut shape);
    shape
}

/// A tensor of this shape that `draw` fills: dense, permuted, narrowed, stepped, flipped or broadcast.
fn some_view(
    shape: &[usize],
    rng: &mut Rng,
    draw: impl FnOnce(&[usize]) -> Result<Tensor>,
) -> Result<Tensor> {
    let mut order = Vec::from_iter(0..shape.len());
    if rng.u32(..3) == 0 {
        rng.shuffle(&mut order);
    }
    let (mut stored, mut slices) = (Vec::new(), Vec::<Slice>::new());
    for &axis in &order {
        let (len, slice) = match (rng.u32(..10), shape[axis]) {
            (0, len) => (len + 3, step(3.., 1)),
            (1, len) => (2 * len - 1, step(0.., 2)),
            (2 | 3, _) => (1, step(0.., 1)),
            (_, len) => (len, step(0.., 1)),
        };
        stored.push(len);
        slices.push(slice);
    }
    let back = Vec::from_iter(
        (0..shape.len()).map(|axis| order.iter().position(|&at| at == axis).unwrap()),
    );
    let view = draw(&stored)?.slice(&slices[..])?.permute(&back[..])?;
    let view = if rng.u32(..8) == 0 { view.flip(rng.usize(..shape.len()))? } else { view };
    view.broadcast_to(shape)
}

/// Small whole numbers, which every dtype holds.
fn numbers(shape: &[usize], dtype: DType, cx: &Context) -> Result<Tensor> {
    Tensor::randint(shape, 0, 200, DType::I32, cx)?.cast(dtype)
}

fn read(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor.cast(DType::F64)?.to_vec()
}

type Function = (fn(Expr, Expr) -> Expr, fn(f64, f64) -> f64);

const FUNCTIONS: [Function; 8] = [
    (|a, b| a + b, |a, b| a + b),
    (|a, b| a - b, |a, b| a - b),
    (|a, b| a * b, |a, b| a * b),
    (|a, b| a / b, |a, b| a / b),
    (|a, b| a.maximum(b), |a, b| if a.is_nan() || a > b { a } else { b }),
    (|a, b| a.minimum(b), |a, b| if a.is_nan() || a < b { a } else { b }),
    (|a, _| a.sqrt(), |a, _| a.sqrt()),
    (|a, _| a.floor(), |a, _| a.floor()),
];

/// Each of these functions is exact in `f32` if it is computed in `f64` and rounded.
fn chains_of_arithmetic(_: &Context) -> Result<()> {
    let (cx, mut rng) = (threads(3)?, Rng::with_seed(1));
    for case in 0..160 {
        let dtype = [DType::F32, DType::F64, DType::BF16, DType::F16][case % 4];
        let shape = some_shape(&mut rng);
        let draw = |shape: &[usize]| Tensor::uniform(shape, 0.5, 3.0, dtype, &cx);
        let inputs = [(); 3].map(|()| some_view(&shape, &mut rng, draw).unwrap());
        let links = rng.choice([1, 1, 2, 3, 5, 14]).unwrap();
        let links = Vec::from_iter(
            (0..links).map(|_| (FUNCTIONS[rng.usize(..8)], rng.usize(..4), rng.bool())),
        );
        let y = Tensor::map(inputs.each_ref(), |[a, b, c]| {
            links.iter().fold(a, |y, &((function, _), other, is_second)| match other {
                3 => function(y, 1.25.into()),
                _ if is_second => function([a, b, c][other], y),
                _ => function(y, [a, b, c][other]),
            })
        })?;

        let inputs = inputs.map(|input| read(&input).unwrap());
        let round = |x: f64| if dtype == DType::F64 { x } else { f64::from(x as f32) };
        let expected = Vec::from_iter((0..y.numel()).map(|at| {
            links.iter().fold(inputs[0][at], |y, &((_, function), other, is_second)| match other {
                3 => round(function(y, 1.25)),
                _ if is_second => round(function(inputs[other][at], y)),
                _ => round(function(y, inputs[other][at])),
            })
        }));
        let expected = Tensor::from_slice(&expected, &shape[..], &cx)?.cast(dtype.compute())?;
        let mut pairs = read(&y)?.into_iter().zip(read(&expected.cast(dtype)?)?);
        let wrong = pairs.position(|(a, b)| a != b && !(a.is_nan() && b.is_nan()));
        assert_eq!(wrong, None, "case {case}: {dtype} {shape:?}");
    }
    Ok(())
}

/// The position of each element in a dense tensor is its value, so a view's are known without a copy.
fn a_scalar_on_either_side(cx: &Context) -> Result<()> {
    for dtype in [DType::F32, DType::F64] {
        let x = Tensor::uniform([9, 1111], 0.5, 3.0, dtype, cx)?;
        let scalar = Tensor::from_slice(&[1.25], [1, 1], cx)?.cast(dtype)?;
        let round = |x: f64| if dtype == DType::F64 { x } else { f64::from(x as f32) };
        for (index, (function, exact)) in FUNCTIONS[..6].iter().enumerate() {
            let after = Tensor::map([&x, &scalar], |[x, scalar]| function(x, scalar))?;
            let before = Tensor::map([&x, &scalar], |[x, scalar]| function(scalar, x))?;
            for ((x, after), before) in read(&x)?.into_iter().zip(read(&after)?).zip(read(&before)?)
            {
                let expected = [exact(x, 1.25), exact(1.25, x)].map(round);
                assert_eq!([after, before], expected, "function {index} of {x} in {dtype}");
            }
        }
    }
    Ok(())
}

fn copies_between_views(_: &Context) -> Result<()> {
    let (cx, mut rng) = (threads(3)?, Rng::with_seed(2));
    for case in 0..120 {
        let dtype = [DType::F32, DType::F64, DType::BF16, DType::U8][case % 4];
        let stored = some_shape(&mut rng);
        let count: usize = stored.iter().product();
        let values = Vec::from_iter((0..count).map(|at| (at % 251) as i32));
        let mut order = Vec::from_iter(0..stored.len());
        rng.shuffle(&mut order);
        let x = Tensor::from_slice(&values, &stored[..], &cx)?.cast(dtype)?.permute(&order[..])?;
        let expected = Vec::from_iter((0..count).map(|mut at| {
            let place = order.iter().rev().map(|&axis| {
                let coordinate = at % stored[axis];
                at /= stored[axis];
                coordinate * stored[axis + 1..].iter().product::<usize>()
            });
            f64::from(values[place.sum::<usize>()])
        }));
        assert!(read(&x.copy()?)? == expected, "case {case}: {dtype} {stored:?} as {order:?}");
        // Joined, it is written between gaps, which must keep their values.
        let axis = rng.usize(..stored.len());
        let gap = x.narrow(axis, 0, 1)?.copy()?;
        let joined = Tensor::cat(&[&gap, &x, &gap], axis)?;
        assert!(read(&joined.narrow(axis, 1, x.size(axis)?)?)? == expected, "case {case}");
        assert!(read(&joined.narrow(axis, 0, 1)?)? == read(&gap)?, "case {case}");
    }
    Ok(())
}

fn indexing(_: &Context) -> Result<()> {
    let (cx, mut rng) = (threads(3)?, Rng::with_seed(3));
    for case in 0..120 {
        let dtype = [DType::F32, DType::F64, DType::BF16, DType::I32][case % 4];
        let shape = some_shape(&mut rng);
        let (axis, len, mut whole) = (rng.usize(..shape.len()), rng.usize(1..6), shape.clone());
        whole[axis] = len;
        let (draw, inner) = (
            |shape: &[usize]| numbers(shape, dtype, &cx),
            shape[axis + 1..].iter().product::<usize>(),
        );
        let (table, source) =
            (some_view(&whole, &mut rng, draw)?, some_view(&shape, &mut rng, draw)?);
        let pick = |shape: &[usize]| Tensor::randint(shape, 0, len as i64, DType::I32, &cx);
        let index = some_view(&shape, &mut rng, pick)?;
        let places =
            Vec::from_iter(index.to_vec::<i32>()?.iter().enumerate().map(|(at, &pick)| {
                (at / inner / shape[axis] * len + pick as usize) * inner + at % inner
            }));

        let what = format!("case {case}: {dtype} {shape:?} along {axis}");
        let mut values = read(&table)?;
        let gathered = Vec::from_iter(places.iter().map(|&at| values[at]));
        assert!(read(&table.gather(axis, &index)?)? == gathered, "{what}");
        let (mut last, terms) = (values.clone(), read(&source)?);
        for (&at, &term) in places.iter().zip(&terms) {
            (values[at], last[at]) = (values[at] + term, term);
        }
        assert!(read(&table.scatter(axis, &index, &source)?)? == last, "{what}");
        let sums = Tensor::from_slice(&values, &whole[..], &cx)?.cast(dtype)?;
        assert!(read(&table.scatter_add(axis, &index, &source)?)? == read(&sums)?, "{what}");
    }
    Ok(())
}
