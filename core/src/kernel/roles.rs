//! The names of each kernel's operands. A launch lists them in order, and this is the one place that
//! says which order.

use std::ops::Index;

use super::{Kernel, PoolKind, Projection, ProjectionKind};

/// What an operand is to its kernel. `X` is always what goes in and `Y` what comes out, and a
/// gradient's operands are named after those of the kernel that it is the gradient of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the documentation of `Kernel` describes them")]
#[rustfmt::skip]
pub enum Role {
    X, Y, Dx, Dy,
    /// The factors of a product.
    A, B,
    Indices, Target,
    /// The imaginary parts of `X` and `Y`.
    Xi, Yi,
    Status,
    Weight, Bias, Residual, Dweight, Dbias, Mean, Variance,
    Q, K, V, Mask, Lse, Dq, Dk, Dv,
    Hidden, Cell, Last, Record, Dhidden, Dcell, Dlast,
    Weight0, Bias0, Y0, Weight1, Bias1, Y1, Weight2, Bias2, Y2, Cos, Sin,
}

impl Role {
    const COUNT: usize = Self::Sin as usize + 1;

    /// The weight, bias and output of each layer of a [`Kernel::Project`].
    pub const LAYERS: [[Self; 3]; 3] = [
        [Self::Weight0, Self::Bias0, Self::Y0],
        [Self::Weight1, Self::Bias1, Self::Y1],
        [Self::Weight2, Self::Bias2, Self::Y2],
    ];
}

/// Where each role's operand is, counting the inputs and then the outputs.
#[derive(Clone, Copy, Debug)]
pub struct Signature {
    /// From 1, so that 0 is none.
    places: [u8; Role::COUNT],
    len: u8,
}

impl Signature {
    const NONE: Self = Self { places: [0; Role::COUNT], len: 0 };

    fn of(roles: &[Role]) -> Self {
        Self::NONE.then(roles)
    }

    fn then(mut self, roles: &[Role]) -> Self {
        for &role in roles {
            self.len += 1;
            self.places[role as usize] = self.len;
        }
        self
    }

    fn then_if(self, present: bool, roles: &[Role]) -> Self {
        if present { self.then(roles) } else { self }
    }

    /// Leaves places for operands that have no role.
    fn skip(self, count: usize) -> Self {
        Self { len: self.len + count as u8, ..self }
    }

    fn of_projection(projection: &Projection) -> Self {
        use Role::*;
        let (layers, outputs) = match projection.kind {
            ProjectionKind::Single(_) => (1, 1),
            ProjectionKind::Gated(_) => (2, 1),
            ProjectionKind::Rotary => (3, 3),
        };
        let norm = Self::of(&[X, Weight]).then_if(projection.centered, &[Bias]);
        let layers = Role::LAYERS[..layers].iter().fold(norm, |all, &[weight, bias, _]| {
            all.then(&[weight]).then_if(projection.bias, &[bias])
        });
        let turns = projection.kind == ProjectionKind::Rotary;
        layers.then_if(turns, &[Cos, Sin]).then(&[Y0, Y1, Y2][..outputs])
    }

    /// Whether it names this many operands. One that names none takes any number.
    pub(crate) fn takes(&self, count: usize) -> bool {
        self.len == 0 || usize::from(self.len) == count
    }

    /// Where the operand with this role is, if there is one.
    #[inline]
    pub fn position(&self, role: Role) -> Option<usize> {
        usize::from(self.places[role as usize]).checked_sub(1)
    }
}

/// Something for each operand of a launch, found by role. Indexing by a role that the kernel lacks
/// panics.
#[derive(Clone, Copy, Debug)]
pub struct Named<'a, T> {
    /// Where each is.
    pub signature: Signature,
    /// In order.
    pub inputs: &'a [T],
    /// In order. Whoever wants only inputs may leave it empty.
    pub outputs: &'a [T],
}

impl<'a, T> Named<'a, T> {
    /// The operand with this role, if the kernel's flags say that there is one.
    #[inline]
    pub fn get(&self, role: Role) -> Option<&'a T> {
        let position = self.signature.position(role)?;
        self.inputs.get(position).or_else(|| self.outputs.get(position - self.inputs.len()))
    }

    /// As indexing, but for as long as the operands live.
    #[inline]
    #[track_caller]
    pub fn at(&self, role: Role) -> &'a T {
        self.get(role).expect("the kernel has an operand with this role")
    }
}

impl<T> Index<Role> for Named<'_, T> {
    type Output = T;

    #[inline]
    #[track_caller]
    fn index(&self, role: Role) -> &T {
        self.at(role)
    }
}

impl Kernel {
    /// Names this kernel's inputs and outputs, or what stands for each.
    #[doc(hidden)]
    #[inline]
    pub fn named<'a, T>(&self, inputs: &'a [T], outputs: &'a [T]) -> Named<'a, T> {
        Named { signature: self.signature(), inputs, outputs }
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    pub(crate) fn signature(&self) -> Signature {
        use Role::*;
        let of = Signature::of;
        let product = |factors, epilogue: &super::Epilogue| {
            let factors: Signature = factors;
            factors.then_if(epilogue.bias, &[Bias]).then_if(epilogue.residual, &[Residual])
        };
        match self {
            // A program or a user's source numbers its own.
            Self::Map(_) | Self::Maps(_) | Self::MapReduce(_) | Self::Custom(_) => Signature::NONE,
            Self::Reduce { .. }
            | Self::Scan(_)
            | Self::Sort { .. }
            | Self::Softmax { .. }
            | Self::Pool(_) => of(&[X, Y]),
            Self::Gather { .. } | Self::Scatter { .. } | Self::Accumulate { .. } => {
                of(&[X, Indices, Y])
            }
            Self::Fft(fft) => of(fft.roles()),
            Self::Linalg(what) => of(what.roles()),
            Self::Matmul => of(&[A, B, Y]),
            Self::Linear(epilogue) => product(of(&[A, B]), epilogue).then(&[Y]),
            Self::ProductMap(both) => {
                let others = both.map.program().inputs().len() - 1;
                product(of(&[A, B]), &both.epilogue).skip(others).then(&[Y])
            }
            Self::Dequantize { indexed, .. } => {
                of(&[Weight]).then_if(*indexed, &[Indices]).then(&[Y])
            }
            Self::QuantizedLinear(epilogue, _) => product(of(&[X, Weight]), epilogue).then(&[Y]),
            Self::Project(projection) | Self::QuantizedProject(projection, _) => {
                Signature::of_projection(projection)
            }
            Self::SoftmaxGrad { .. } => of(&[Y, Dy, Dx]),
            Self::Norm(norm) => {
                of(&[X]).then_if(norm.weight, &[Weight]).then_if(norm.bias, &[Bias]).then(&[Y])
            }
            Self::NormGrad(norm) => of(&[X, Dy])
                .then_if(norm.weight, &[Weight])
                .then(&[Dx])
                .then_if(norm.weight, &[Dweight])
                .then_if(norm.bias, &[Dbias]),
            Self::GroupNorm { .. } => of(&[X, Weight, Bias, Y]),
            Self::BatchNorm { .. } => of(&[X, Weight, Bias, Y, Mean, Variance]),
            Self::BatchNormGrad { .. } => of(&[X, Dy, Weight, Mean, Variance, Dx, Dweight, Dbias]),
            Self::CrossEntropy { .. } => of(&[X, Target, Y, Lse]),
            Self::Attention(attention)
            | Self::DropoutAttention(attention, _)
            | Self::LimitedAttention(attention, _) => {
                of(&[Q, K, V]).then_if(attention.mask, &[Mask]).then(&[Y, Lse])
            }
            Self::AttentionGrad(attention)
            | Self::DropoutAttentionGrad(attention, _)
            | Self::LimitedAttentionGrad(attention, _) => {
                of(&[Q, K, V, Y, Lse, Dy]).then_if(attention.mask, &[Mask]).then(&[Dq, Dk, Dv])
            }
            Self::Lstm { mask, record, .. } => of(&[X, Weight, Hidden, Cell])
                .then_if(*mask, &[Mask])
                .then(&[Y, Last])
                .then_if(*record, &[Record]),
            Self::LstmGrad { mask, .. } => {
                of(&[Dy, Dlast, Weight, Record]).then_if(*mask, &[Mask]).then(&[Dx, Dhidden, Dcell])
            }
            Self::Conv(_, epilogue) => product(of(&[X, Weight]), epilogue).then(&[Y]),
            Self::ConvInputGrad(_) => of(&[Dy, Weight, Dx]),
            Self::ConvWeightGrad(_) => of(&[X, Dy, Dweight]),
            Self::PoolGrad(pool) => of(&[Dy]).then_if(pool.kind == PoolKind::Max, &[X]).then(&[Dx]),
        }
    }
}
