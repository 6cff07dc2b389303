//! The [`Device`] itself: memory, and the choice of a routine for each kernel.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use ebbtide_core::device::{
    Capacity, DeviceError, DeviceInfo, Launch, Operand, Span, SpanMut, Support,
};
use ebbtide_core::internal::{Planning, Role};
use ebbtide_core::kernel::{Kernel, Merge};
use ebbtide_core::{Device, Error, Result};
use smallvec::SmallVec;

use crate::attention::{Backward, Forward};
use crate::buffer::CpuBuffer;
use crate::conv::{Convolution, Pass};
use crate::lstm::Lstm;
use crate::operands::{Bound, Operands};
use crate::pool::Pooling;
use crate::simd::InstructionSet;
use crate::team::Team;
use crate::work::{Crew, Routine};
use crate::{attention, fft, gemm, index, linalg, map, quantized, reduce, rows, scan, sort};

type Chosen = Box<dyn Routine + Send + Sync>;

/// The host's processor and memory.
#[derive(Debug)]
pub struct Cpu {
    info: DeviceInfo,
    team: Arc<Team>,
    /// Marks this device's buffers.
    id: u64,
}

impl Cpu {
    /// The most threads that a device can have.
    pub const MAX_THREADS: usize = 1024;

    /// With one thread for each core that the process may use, or as many as `RAYON_NUM_THREADS`
    /// says. All devices made this way share their threads.
    pub fn new() -> Result<Self> {
        static TEAM: LazyLock<Arc<Team>> = LazyLock::new(|| {
            let asked = std::env::var("RAYON_NUM_THREADS").ok().and_then(|n| n.parse().ok());
            let threads = asked.or_else(|| std::thread::available_parallelism().ok());
            Arc::new(Team::new(threads.map_or(1, NonZeroUsize::get).min(Cpu::MAX_THREADS)))
        });
        Self::with_team(Arc::clone(&TEAM))
    }

    /// With threads of its own, the caller of each operation counting as one of them.
    pub fn with_threads(threads: usize) -> Result<Self> {
        if !(1..=Self::MAX_THREADS).contains(&threads) {
            let message = format!("needs 1 to {} threads, not {threads}", Self::MAX_THREADS);
            return Err(Error::invalid("Cpu::with_threads", message));
        }
        Self::with_team(Arc::new(Team::new(threads)))
    }

    /// How many threads share a kernel. It is 1 if the OS refused to start more.
    pub fn threads(&self) -> usize {
        self.team.threads()
    }

    /// Chooses the instructions that every `Cpu` of this process uses, whatever
    /// `EBBTIDE_INSTRUCTION_SET` says. It fails if the machine lacks them, or if an earlier call or an
    /// earlier device has settled on others.
    ///
    /// ```standalone_crate
    /// use ebbtide_cpu::{Cpu, InstructionSet};
    ///
    /// Cpu::set_instruction_set(InstructionSet::Plain)?;
    /// assert_eq!(Cpu::new()?.instruction_set(), InstructionSet::Plain);
    /// # Ok::<(), ebbtide_core::Error>(())
    /// ```
    pub fn set_instruction_set(set: InstructionSet) -> Result<()> {
        const NAME: &str = "Cpu::set_instruction_set";
        let used = set.choose(NAME)?;
        let late =
            || format!("this process already uses {used}; choose {set} before the first device");
        (used == set).then_some(()).ok_or_else(|| Error::invalid(NAME, late()))
    }

    /// The instructions that the kernels may use.
    pub fn instruction_set(&self) -> InstructionSet {
        InstructionSet::get()
    }

    fn with_team(team: Arc<Team>) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        static NAME: LazyLock<String> = LazyLock::new(|| brand().unwrap_or_else(|| "CPU".into()));
        InstructionSet::settle()?;
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let mut info = DeviceInfo::new("cpu", &*NAME);
        info.renormalizes_attention = true;
        info.exact_maps = true;
        info.overwrites_dy = true;
        info.rounds_inputs = true;
        Ok(Self { info, team, id })
    }

    /// How to run any kernel but a map, or `None` to have it lowered.
    fn routine(&self, kernel: &Kernel, inputs: &[Operand], outputs: &[Operand]) -> Option<Chosen> {
        use Role::{Dx, Dy, X, Y};
        let (threads, of) = (self.threads(), &kernel.named(inputs, outputs));
        let convolve = |conv, pass, [x, y]: [Role; 2]| -> Chosen {
            Box::new(Convolution::new(conv, pass, [&of[x], &of[y]], threads))
        };
        let sizes = |settings, dropout| attention::Sizes::new(settings, dropout, of);
        Some(match *kernel {
            Kernel::Maps(ref each) => Box::new(map::Sets::new(each, outputs)),
            Kernel::Reduce { op, axes } => Box::new(reduce::Reduce::new(op, axes, &of[X])),
            Kernel::MapReduce(ref both) => Box::new(reduce::Reduce::of_map(both)?),
            Kernel::Scan(op) => Box::new(scan::Scan::new(op, &of[X])),
            Kernel::Gather { axis } => Box::new(index::Gather::new(axis, &of[Y])),
            Kernel::Scatter { axis } => {
                Box::new(index::Scatter::new(axis, Merge::Last, &of[X], &of[Y]))
            }
            Kernel::Accumulate { axis, merge } => {
                Box::new(index::Scatter::new(axis, merge, &of[X], &of[Y]))
            }
            Kernel::Sort { descending } => Box::new(sort::Sort::new(descending, &of[X])),
            Kernel::Matmul => Box::new(gemm::Matmul::new(of, Default::default(), threads)?),
            Kernel::Linear(epilogue) => Box::new(gemm::Matmul::new(of, epilogue, threads)?),
            Kernel::ProductMap(ref both) => Box::new(gemm::Matmul::with_map(of, both, threads)?),
            Kernel::Dequantize { scheme, .. } => {
                Box::new(quantized::Dequantize::new(scheme, &of[Y])?)
            }
            Kernel::QuantizedLinear(epilogue, product) => {
                Box::new(quantized::Product::linear(epilogue, product, of, threads)?)
            }
            Kernel::QuantizedProject(projection, ref products) => {
                Box::new(quantized::Product::projection(projection, products, of, threads)?)
            }
            Kernel::Fft(settings) => Box::new(fft::Fourier::new(settings, &of[X])?),
            Kernel::Linalg(what) => Box::new(linalg::Factorization::new(what, of, threads)?),
            Kernel::Softmax { log } => Box::new(rows::Softmax::new(log, &of[Y], false)),
            Kernel::SoftmaxGrad { log } => Box::new(rows::Softmax::new(log, &of[Y], true)),
            Kernel::Norm(norm) => Box::new(rows::RowNorm::forward(norm, &of[X])),
            Kernel::NormGrad(norm) => Box::new(rows::RowNorm::backward(norm, &of[X])),
            Kernel::GroupNorm { eps } => Box::new(rows::GroupNorm::new(eps, &of[X])?),
            Kernel::BatchNorm { eps } => Box::new(rows::BatchNorm::new(eps, &of[X], false)),
            Kernel::BatchNormGrad { eps } => Box::new(rows::BatchNorm::new(eps, &of[X], true)),
            Kernel::CrossEntropy { smoothing } => {
                Box::new(rows::CrossEntropy::new(smoothing, &of[X]))
            }
            Kernel::Attention(settings) => Box::new(Forward::new(sizes(settings, None), threads)),
            Kernel::AttentionGrad(settings) => {
                Box::new(Backward::new(sizes(settings, None), threads))
            }
            Kernel::DropoutAttention(settings, dropout) => {
                Box::new(Forward::new(sizes(settings, Some(dropout)), threads))
            }
            Kernel::DropoutAttentionGrad(settings, dropout) => {
                Box::new(Backward::new(sizes(settings, Some(dropout)), threads))
            }
            Kernel::LimitedAttention(settings, dropout) => {
                Box::new(Forward::new(sizes(settings, dropout), threads))
            }
            Kernel::LimitedAttentionGrad(settings, dropout) => {
                Box::new(Backward::new(sizes(settings, dropout), threads))
            }
            Kernel::Lstm { reverse, .. } => Box::new(Lstm::new([reverse, false], of, threads)?),
            Kernel::LstmGrad { reverse, .. } => Box::new(Lstm::new([reverse, true], of, threads)?),
            Kernel::Conv(conv, epilogue) => convolve(conv, Pass::Forward(epilogue), [X, Y]),
            Kernel::ConvInputGrad(conv) => convolve(conv, Pass::InputGrad, [Dx, Dy]),
            Kernel::ConvWeightGrad(conv) => convolve(conv, Pass::WeightGrad, [X, Dy]),
            Kernel::Pool(pool) => Box::new(Pooling::new(pool, [&of[X], &of[Y]], false)),
            Kernel::PoolGrad(pool) => Box::new(Pooling::new(pool, [&of[Dx], &of[Dy]], true)),
            _ => return None,
        })
    }

    /// Answers `prepare`, and hands `keep` the routine, if there is one to keep.
    #[inline]
    fn support(
        &self,
        (kernel, inputs, outputs): (&Kernel, &[Operand], &[Operand]),
        keep: impl FnOnce(Chosen),
    ) -> Support {
        if let Kernel::Map(_) = kernel {
            return Support::Native { scratch: 0 };
        }
        let Some(routine) = self.routine(kernel, inputs, outputs) else { return Support::Lower };
        let scratch = routine.needs().at_most(self.threads()).bytes();
        keep(routine);
        Support::Native { scratch }
    }

    fn run(&self, launch: &Launch<'_, CpuBuffer>) -> Result<(), DeviceError> {
        let (kernel, inputs, outputs) = (launch.kernel(), launch.inputs(), launch.outputs());
        let mut bound = SmallVec::<[Bound<'_>; 12]>::new();
        for (index, operand) in inputs.iter().chain(outputs).enumerate() {
            let span = match index.checked_sub(inputs.len()) {
                Some(output) => launch.output(output).span,
                None => launch.input(index).span,
            };
            let block = CpuBuffer::address(span, self.id)?;
            let (dtype, offset) = (operand.dtype, operand.layout.offset());
            // Loops take whole vectors wherever their slice allows, so it ends with the operand.
            let size = span.size().min(operand.layout.extent().end.max(offset) * dtype.size());
            bound.push(Bound { operand, block, size, dtype, offset });
        }
        let (bound_inputs, bound_outputs) = bound.split_at(inputs.len());
        let operands = Operands(kernel.named(bound_inputs, bound_outputs));
        let scratch = match launch.scratch() {
            // SAFETY: the scratch lies inside its buffer, and is this launch's alone.
            Some(span) => unsafe {
                std::slice::from_raw_parts_mut(CpuBuffer::address(span, self.id)?, span.size())
            },
            None => &mut [],
        };
        let unprepared = || {
            DeviceError::Failed(format!("{} was launched without being prepared", kernel.name()))
        };
        let routine: &dyn Routine = match (kernel, launch.kept::<Chosen>(self.id)) {
            (Kernel::Map(map), _) => &map::Elementwise::new(map, &outputs[0]),
            (_, Some(kept)) => &**kept,
            (_, None) => &*self.routine(kernel, inputs, outputs).ok_or_else(unprepared)?,
        };
        let needs = routine.needs().at_most(self.threads());
        let scratch = scratch.get_mut(..needs.bytes()).ok_or_else(unprepared)?;
        let (shared, mut crew) = Crew::new(&self.team, needs, scratch);
        routine.run(&operands, shared, &mut crew);
        Ok(())
    }
}

fn brand() -> Option<String> {
    let mut system = sysinfo::System::new().ok()?;
    system.refresh_cpu_list(sysinfo::CpuRefreshKind::nothing());
    Some(system.cpus().first()?.brand().trim().to_owned()).filter(|brand| !brand.is_empty())
}

fn same_length(span: usize, host: usize) -> Result<(), DeviceError> {
    let mismatch = || DeviceError::Failed(format!("cannot copy between {span} and {host} bytes"));
    (span == host).then_some(()).ok_or_else(mismatch)
}

impl Device for Cpu {
    type Buffer = CpuBuffer;

    #[inline]
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn capacity(&self) -> Option<Capacity> {
        Capacity::host()
    }

    fn alloc(&self, bytes: usize) -> Result<CpuBuffer, DeviceError> {
        CpuBuffer::new(bytes, self.id)
    }

    fn free(&self, buffer: CpuBuffer) {
        drop(buffer);
    }

    fn upload(&self, to: SpanMut<'_, CpuBuffer>, from: &[u8]) -> Result<(), DeviceError> {
        same_length(to.span().size(), from.len())?;
        let to = CpuBuffer::address(to.span(), self.id)?;
        // SAFETY: the span is that long, lies inside its buffer, and is ours to write.
        unsafe { to.copy_from_nonoverlapping(from.as_ptr(), from.len()) };
        Ok(())
    }

    fn download(&self, from: Span<'_, CpuBuffer>, to: &mut [u8]) -> Result<(), DeviceError> {
        same_length(from.size(), to.len())?;
        let from = CpuBuffer::address(from, self.id)?;
        // SAFETY: the span is that long and lies inside its buffer, which the OS initialised.
        unsafe { from.copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) };
        Ok(())
    }

    fn copy(
        &self,
        to: SpanMut<'_, CpuBuffer>,
        from: Span<'_, CpuBuffer>,
    ) -> Result<(), DeviceError> {
        let start = CpuBuffer::address(from, self.id)?;
        // SAFETY: the span lies inside its buffer, which the OS initialised, and nothing writes it.
        self.upload(to, unsafe { std::slice::from_raw_parts(start, from.size()) })
    }

    #[inline]
    fn prepare(
        &self,
        kernel: &Kernel,
        inputs: &[Operand],
        outputs: &[Operand],
    ) -> Result<Support, DeviceError> {
        Ok(self.support((kernel, inputs, outputs), drop))
    }

    #[inline]
    fn prepare_launch(&self, planning: &Planning<'_>) -> Result<Support, DeviceError> {
        Ok(self.support(planning.parts(), |routine| planning.keep(self.id, routine)))
    }

    #[inline]
    fn launch(&self, launch: Launch<'_, CpuBuffer>) -> Result<(), DeviceError> {
        let run = || {
            if map::run_if_tiny(&launch, self.id).is_some() { Ok(()) } else { self.run(&launch) }
        };
        cfg_select! {
            ebbtide_sanitize => { crate::fence::run_apart(&launch, self.id, run) }
            _ => { run() }
        }
    }

    #[inline]
    fn sync(&self) -> Result<(), DeviceError> {
        Ok(())
    }
}
