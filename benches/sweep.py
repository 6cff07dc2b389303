#!/usr/bin/env python3
"""Times ebbtide beside PyTorch on 200 random cases, on the CPU, and checks that they agree.

It fails if a case is slower than the floor. docs/performance.md describes the method.
"""

import argparse
import json
import math
import os
import re
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import linalg_cases
import runners
from results import TOLERANCES
from runners import Failure, Worker
from sweep_cases import Case, cases

ROUNDS, TURN_MS = 4, 30
FEWEST_SAMPLES, MOST_SAMPLES = 2, 1000
# Idle threads spin for some milliseconds, and would take a core from the other library's turn.
PAUSE_SECONDS = 0.01

# ebbtide's and PyTorch's milliseconds, by the text of the case.
Times = dict[str, list[float]]


def turns(expected_ms: dict[Worker, float]) -> list[float]:
    """For each worker the median of its best turn, since disturbances only add time."""
    best = dict.fromkeys(expected_ms, math.inf)
    for _ in range(ROUNDS):
        for worker, first in expected_ms.items():
            time.sleep(PAUSE_SECONDS)
            count = round(TURN_MS / min(first, best[worker]))
            samples = worker.ask("time", max(FEWEST_SAMPLES, min(MOST_SAMPLES, count)))
            best[worker] = min(best[worker], statistics.median_low(samples))
    return list(best.values())


def load(case: Case, ours: Worker, path: str | None) -> float:
    """The milliseconds of ebbtide's first run."""
    first = ours.ask("load", asdict(case), path)
    ours.bind_threads()
    return first["ms"]


def beside_pytorch(case: Case, ours: Worker, pytorch: Worker) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "case.safetensors")
        our_first = load(case, ours, path)
        their_first = pytorch.ask("load_case", asdict(case), path)
    difference, tolerance = their_first["difference"], TOLERANCES[case.dtype]
    if not difference <= tolerance:
        raise Failure(f"the outputs differ by {difference:.2g}, past {tolerance:g}")
    return turns({ours: our_first, pytorch: their_first["ms"]})


def beside_saved(case: Case, ours: Worker, saved: Times) -> list[float]:
    if str(case) not in saved:
        raise Failure("it has no saved time")
    return [*turns({ours: load(case, ours, None)}), saved[str(case)][1]]


def select(drawn: list[Case], filters: list[str]) -> dict[int, Case]:
    wanted = set() if filters else set(range(len(drawn)))
    for text in filters:
        if span := re.fullmatch(r"(\d+)(?:-(\d+))?", text):
            matches = list(range(len(drawn))[int(span[1]) : int(span[2] or span[1]) + 1])
        else:
            matches = [n for n, case in enumerate(drawn) if text in f"{case.op} {case.dtype}"]
        if not matches:
            raise Failure(f"no case matches {text!r}; --list shows them")
        wanted.update(matches)
    return {number: drawn[number] for number in sorted(wanted)}


def line(number: int, case: Case, ours: float, theirs: float) -> str:
    return f"{number:>4} {ours:9.3f} {theirs:9.3f} {theirs / ours:6.2f}  {case}"


def sweep(chosen: dict[int, Case], args: argparse.Namespace, cleanup: ExitStack) -> bool:
    """Whether every case ran, agreed and reached the floor."""
    os.environ["RAYON_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(args.threads)
    saved = json.loads(args.reuse.read_text()) if args.reuse else None
    binary = args.ebbtide or runners.build_ebbtide("--bench=sweep")
    ours = Worker("ebbtide", "default", [str(binary.absolute()), "serve"])
    command = runners.python_worker("pytorch", "cpu", args.threads)
    pytorch = Worker("pytorch", "keep", command, bound=True)
    cleanup.callback(ours.close)
    cleanup.callback(pytorch.close)

    print("case   ebbtide   PyTorch  speed  (milliseconds, and a multiple of PyTorch's speed)")
    times = {}
    for number, case in chosen.items():
        try:
            if saved is None:
                times[number] = beside_pytorch(case, ours, pytorch)
            else:
                times[number] = beside_saved(case, ours, saved)
            print(line(number, case, *times[number]), flush=True)
        except Failure as failure:
            print(f"{number:>4} failed: {case}: {failure}", flush=True)
    if args.save:
        args.save.write_text(json.dumps({str(chosen[n]): pair for n, pair in times.items()}))

    ratios = {number: theirs / ms for number, (ms, theirs) in times.items()}
    slow = sorted((n for n in ratios if ratios[n] < args.floor), key=ratios.__getitem__)
    if ratios:
        mean = statistics.geometric_mean(ratios.values())
        print(
            f"\n{len(ratios)} of {len(chosen)} cases ran, at {mean:.2f} times PyTorch's speed as a "
            f"geometric mean. Under 1: {sum(ratio < 1 for ratio in ratios.values())}. "
            f"Under {args.floor:g}: {len(slow)}."
        )
    for number in slow:
        print(line(number, chosen[number], *times[number]))
    return len(times) == len(chosen) and not slow


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("filters", nargs="*", metavar="FILTER", help="7, 10-19, or part of an operation or dtype")
    add("--list", action="store_true", help="list the cases, and run nothing")
    add("--linalg", action="store_true", help="the cases of linalg and fft instead")
    add("--seed", type=int, default=0, help="another gives other cases (default: 0)")
    add("--floor", type=float, default=0.6, help="as a multiple of PyTorch's speed (default: 0.6)")
    add("--threads", type=runners.positive, default=os.cpu_count(), help="(default: every core)")
    add("--ebbtide", type=Path, metavar="PATH", help="benches/sweep.rs, built (default: build it)")
    add("--save", type=Path, metavar="FILE", help="write the times as JSON")
    add("--reuse", type=Path, metavar="FILE", help="PyTorch's times from --save; checks no output")
    args = parser.parse_args()
    try:
        chosen = select(linalg_cases.cases() if args.linalg else cases(args.seed), args.filters)
        if args.list:
            print("\n".join(f"{number:>4}  {case}" for number, case in chosen.items()))
            return
        with ExitStack() as cleanup:
            passed = sweep(chosen, args, cleanup)
    except (Failure, OSError, json.JSONDecodeError) as failure:
        sys.exit(f"sweep.py: {failure}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
