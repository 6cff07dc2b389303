"""What a comparison measured, and the figures that follow from it."""

import statistics
from dataclasses import dataclass, field
from typing import Any

TITLES = {
    "pytorch": "PyTorch",
    "compile": "torch.compile",
    "onnxruntime": "ONNX Runtime",
    "candle": "candle",
    "burn": "burn",
}
PYTORCH_MODES = ["pytorch", "compile"]

# Rows on shapes and dtypes off the usual path. They stay out of the single kernels' mean.
FURTHER = [
    "matmul_bf16",
    "softmax_short",
    "layer_norm_short",
    "conv7x7",
    "matmul_batch",
    "sort",
    "exp_f64",
    "gpt2_train_bf16",
]

SEVERAL_KERNELS = ("resnet", "gpt2", "smollm2", "lstm", "minilm", "whisper", "chain", "small_adds")

# The largest difference between two outputs, as a share of the largest value. It allows for sums
# taken in another order, and in TF32 and bf16 for roundings made at other points.
TOLERANCES = {"f64": 1e-10, "f32": 1e-4, "tf32": 1e-2, "bf16": 3e-2}
# The same between two losses for which each library drew its own dropout.
DROPOUT_TOLERANCE = 3e-2

# By default, the seconds in which a peer on the CPU must load a workload, with one run or two.
PATIENCE = 120

# The speed to reach on an H100, as a multiple of eager PyTorch's.
TARGETS = {
    "attention_bf16": 0.8,
    "attention_bf16_backward": 0.8,
    "resnet18_train": 0.8,
    "gpt2_decode": 4.0,
    "smollm2_decode_bf16": 4.0,
    "gpt2_train_bf16": 1.0,
}


@dataclass
class Timing:
    """One library on one workload."""

    # The median of each round's samples, in milliseconds.
    rounds: list[float] = field(default_factory=list)
    allocator: str = "default"

    @property
    def ms(self) -> float:
        return statistics.median(self.rounds)

    @property
    def spread(self) -> float:
        """Half the range of the rounds, as a share of their median."""
        return (max(self.rounds) - min(self.rounds)) / 2 / self.ms


@dataclass
class Row:
    """One workload. `facts` is what `ebbtide bench --json` says of it."""

    facts: dict[str, Any]
    ours: Timing = field(default_factory=Timing)
    peers: dict[str, Timing] = field(default_factory=dict)
    # Libraries that stopped or gave another answer, and how.
    faults: dict[str, str] = field(default_factory=dict)
    # Whether each of ebbtide's runs is one deferred step.
    deferred: bool = False
    # Peers that had not loaded it in time, and those that are timed by their first run alone.
    stopped: set[str] = field(default_factory=set)
    run_once: set[str] = field(default_factory=set)

    @property
    def label(self) -> str:
        return f"`{self.facts['name']}`" + (" deferred" if self.deferred else "")

    def speedup(self, *peers: str) -> float | None:
        """Our speed as a multiple of the fastest of these peers', by default of all."""
        times = [timing.ms for name, timing in self.peers.items() if name in peers or not peers]
        return min(times) / self.ours.ms if times and self.ours.rounds else None

    def limit_ms(self, limits: dict[str, Any]) -> float | None:
        """The time of the arithmetic or of the memory traffic, whichever is longer, if known."""
        flops, rate = self.facts["flops"], limits["flops"].get(self.facts["dtype"])
        if flops and not rate:
            return None
        arithmetic = flops / rate if flops else 0.0
        return max(arithmetic, self.facts["bytes"] / limits["bytes"]) * 1e3

    @property
    def is_single_kernel(self) -> bool:
        name = self.facts["name"]
        return not name.startswith(SEVERAL_KERNELS) and name not in FURTHER


@dataclass
class Results:
    hardware: str
    threads: int
    versions: dict[str, str]
    # {"flops": a rate for each dtype, "bytes": a rate}
    limits: dict[str, Any]
    shows_targets: bool
    patience: int
    rows: list[Row] = field(default_factory=list)
