"""The processes that compare.py measures: ebbtide, the peers' workers and the machine's limits."""

import argparse
import itertools
import json
import os
import platform
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BENCHES = Path(__file__).resolve().parent

# Under scripts/with-cuda-sim, PyTorch runs on the CPU and no time means anything.
SIMULATED = bool(os.environ.get("EBBTIDE_CUDA_SIM"))

# With `keep`, glibc holds on to freed memory, so that large outputs stop faulting their pages in.
ALLOCATORS = {
    "default": {},
    "keep": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"},
}

# A core for each of OpenMP's threads. Where the scheduler leaves two on one core, each spins out
# its time slice at a barrier, and an operation of microseconds takes milliseconds.
BOUND = {"OMP_PROC_BIND": "true"}

# A virtual machine's model name may say nothing of these.
FEATURES = {"avx2": "AVX2", "avx512f": "AVX-512", "avx512_bf16": "BF16", "amx_bf16": "AMX"}


class Failure(Exception):
    """A process failed, and has said why on stderr."""


class TooSlow(Failure):
    """A process was stopped for taking too long."""


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def output(*command: str | Path) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode != 0:
        raise Failure(f"`{' '.join(map(str, command))}` ended with status {done.returncode}")
    return done.stdout


def build(manifest: Path, *target: str) -> Path:
    cargo = ["cargo", "build", "--release", "--message-format=json-render-diagnostics"]
    messages = output(*cargo, "--manifest-path", manifest, *target).splitlines()
    return Path(next(filter(None, (json.loads(line).get("executable") for line in messages))))


def build_ebbtide(target: str, device: str = "cpu") -> Path:
    """The command, or a benchmark of its package."""
    features = ["--no-default-features"] if device == "cpu" else []
    return build(BENCHES.parent / "cli/Cargo.toml", target, *features)


@dataclass
class Ebbtide:
    """The `ebbtide bench` command."""

    binary: Path
    device: str
    # "--large", "--small" or neither
    sizes: list[str]

    def uses_tf32(self, name: str) -> bool:
        """As PyTorch does by default: on a GPU, for convolutions."""
        return self.device != "cpu" and name.startswith(("conv", "resnet"))

    def bench(self, *arguments: str | Path) -> str:
        return output(self.binary, "bench", "--device", self.device, *self.sizes, *arguments)

    def bench_one(self, name: str, *arguments: str | Path) -> str:
        return self.bench(
            name, "--exact", *(["--tf32"] if self.uses_tf32(name) else []), *arguments
        )

    def workloads(self) -> list[dict[str, Any]]:
        return json.loads(self.bench("--list", "--json"))["workloads"]

    def save(self, name: str, path: Path) -> None:
        self.bench_one(name, "--save", path)

    def time(self, name: str, samples: int, deferred: bool) -> dict[str, Any]:
        flags = ["--json", f"--samples={samples}", *(["--deferred"] if deferred else [])]
        report = json.loads(self.bench_one(name, *flags))
        return report["workloads"][0] | ({"dtype": "tf32"} if self.uses_tf32(name) else {})


class Worker:
    """A peer's process under one allocator setting. A request and its answer are a line of JSON.

    ["version"]           the library's version
    ["load", name, path]  runs a workload once on the tensors of `ebbtide bench --save`, and gives
                          {"difference": from ebbtide's output, "ms": ...}, or null if it lacks it.
                          If the run draws dropout, its difference is "with_dropout", and
                          "difference" is from a run without.
    ["load_case", case, path]  the same for a case of sweep.py
    ["time", samples]     the milliseconds of that many further runs
    ["unload"]            frees the workload
    ["limits", side]      a GPU's rates, from matrices of this side
    """

    def __init__(self, peer: str, allocator: str, command: list[str], bound: bool = False) -> None:
        self.peer, self.allocator, self.command = peer, allocator, command
        self.settings = ALLOCATORS[allocator] | (BOUND if bound else {})
        self.process: subprocess.Popen[str] | None = None

    def ask(self, *request: Any, patience: float | None = None) -> Any:
        """The answer, unless it takes more seconds than `patience`."""
        if self.process is None:
            settings = os.environ | self.settings
            if SIMULATED:
                # PyTorch must not load the simulator in place of its own libraries.
                settings.pop("LD_LIBRARY_PATH", None)
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(
                self.command, stdin=pipe, stdout=pipe, env=settings, text=True
            )
        assert self.process.stdin and self.process.stdout
        print(json.dumps(request), file=self.process.stdin, flush=True)
        start = time.monotonic()
        watchdog = threading.Timer(patience or 0, self.process.kill)
        try:
            if patience:
                watchdog.start()
            answer = self.process.stdout.readline()
        finally:
            watchdog.cancel()
        if patience and time.monotonic() - start >= patience:
            self.close()
            raise TooSlow(f"{self.peer} took over {patience:g} s")
        if not answer:
            self.close()
            raise Failure(f"{self.peer} stopped at the request {json.dumps(request)}")
        return json.loads(answer)

    def bind_threads(self) -> None:
        """What BOUND does, for a running process that has no OpenMP. Only Linux allows it."""
        if sys.platform == "linux" and self.process:
            threads = sorted(map(int, os.listdir(f"/proc/{self.process.pid}/task")))
            for thread, core in zip(threads, itertools.cycle(sorted(os.sched_getaffinity(0)))):
                os.sched_setaffinity(thread, [core])

    def close(self) -> None:
        """Ends the process. A later request starts another."""
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.process = None


def python_worker(peer: str, device: str, threads: int) -> list[str]:
    device = "cpu" if SIMULATED else device
    return [sys.executable, str(BENCHES / "worker.py"), peer, device, str(threads)]


def cpu_limits(threads: int) -> dict[str, Any]:
    """Compiled here, since it must use this processor's own instructions."""
    flags = ["--edition=2024", "-Copt-level=3", "-Ctarget-cpu=native"]
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder) / "limits"
        output("rustc", *flags, BENCHES / "peers/src/bin/limits.rs", "-o", binary)
        f32, bf16, bandwidth = map(float, output(binary, str(threads)).split())
    # AMX and Arm have instructions for bf16 that limits.rs does not time, so it has no limit there.
    known = "amx_bf16" not in cpu_info("flags") and platform.machine() in ["x86_64", "AMD64"]
    return {"flops": {"f32": f32} | ({"bf16": bf16} if known else {}), "bytes": bandwidth}


def cpu_info(field: str) -> str:
    """A field of Linux's /proc/cpuinfo, or nothing."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), "")


def hardware(device: str) -> str:
    if device != "cpu":
        if SIMULATED:
            return "the CUDA simulator"
        index = device.partition(":")[2] or "0"
        return output(
            "nvidia-smi", "-i", index, "--query-gpu=name", "--format=csv,noheader"
        ).strip()
    flags = cpu_info("flags").split()
    features = ", ".join(title for flag, title in FEATURES.items() if flag in flags)
    return (cpu_info("model name") or platform.machine()) + (f" ({features})" if features else "")
