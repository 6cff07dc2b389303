#!/usr/bin/env python3
"""Times ebbtide beside PyTorch, ONNX Runtime, candle and burn, and checks that they agree.

A run of every workload and peer on the CPU rewrites the table and chart of docs/performance.md,
which describes the method. Any other run only prints.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import gguf_rows
import report
import runners
from results import (
    DROPOUT_TOLERANCE,
    PATIENCE,
    PYTORCH_MODES,
    TARGETS,
    TITLES,
    TOLERANCES,
    Results,
    Row,
    Timing,
)
from runners import BENCHES, Ebbtide, Failure, TooSlow, Worker, positive

RUST_PEERS = ["candle", "burn"]

# A library's turn is as many runs as fill this time, and at least one. A GPU has only one
# round, after a first run that is slow with compiling and tuning, so it takes more.
TURN_MS = 150
MOST_SAMPLES = 200
FEWEST_ON_A_GPU = 11
# Before each turn, as in `ebbtide bench`, since idle threads and caches take a while to come back.
WARM_UP_MS = 100

# Without --rounds, a workload stops early once it has had so many rounds and taken so many seconds.
# A shared machine's speed changes from one second to the next, so short workloads need many.
ROUNDS, ENOUGH = 11, [(2, 20), (3, 14)]

# An eager peer's first run of this many milliseconds is its only one. Warming up is a trifle in it.
LONG_RUN_MS = 60_000
# A peer has only one round if it takes so long, and so many times as long as the fastest peer.
STRAGGLER_MS, STRAGGLER_TIMES = 1000, 20


class Contest:
    """One workload, run by every library in turn. A training step has a second, deferred row."""

    def __init__(self, facts: dict[str, str], ebbtide: Ebbtide, patience: int) -> None:
        self.name, self.ebbtide, self.row = facts["name"], ebbtide, Row(facts)
        self.patience = patience
        self.rows = [self.row]
        self.trains = "_train" in self.name
        if self.trains:
            self.rows.append(replace(self.row, ours=Timing(), deferred=True))
        self.timings: dict[Worker, Timing] = {}
        # What each worker said of its first run.
        self.firsts: dict[Worker, dict[str, float]] = {}

    def samples_for(self, ms: float) -> int:
        if runners.SIMULATED:
            return 1
        fewest = 1 if self.ebbtide.device == "cpu" else FEWEST_ON_A_GPU
        return max(fewest, min(MOST_SAMPLES, round(TURN_MS / ms)))

    def run(self, workers: list[Worker], rounds: int | None) -> list[Row]:
        start = time.monotonic()
        if self.trains:
            # Every loaded worker holds gigabytes, and a step allocates as much, which `keep` suits.
            workers = [worker for worker in workers if worker.allocator == "keep"] or workers
        try:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "workload.safetensors"
                self.ebbtide.save(self.name, path)
                for worker in workers:
                    self.load(worker, path)
            for number in range(rounds or ROUNDS):
                taken = time.monotonic() - start
                if not rounds and any(number >= n and taken > seconds for n, seconds in ENOUGH):
                    break
                self.round(number)
                if number == 0 and self.retire_stragglers():
                    start = time.monotonic()
            self.check_outputs()
        except Failure as failure:
            self.fault("ebbtide", "failed", str(failure))
        for worker in self.timings:
            worker.ask("unload")
        return self.rows

    def fault(self, library: str, verdict: str, detail: str) -> None:
        print(f"{self.name}: {detail}", file=sys.stderr)
        self.row.faults[library] = verdict
        self.row.peers.pop(library, None)

    def load(self, worker: Worker, path: Path) -> None:
        # Compiling takes minutes anyway, and its products are those of the eager mode.
        compiles = worker.peer == "compile"
        slow = self.row.stopped | self.row.run_once
        if worker.peer in slow or compiles and "pytorch" in slow:
            return
        patience = self.patience if self.ebbtide.device == "cpu" and not compiles else None
        try:
            first = worker.ask("load", self.name, str(path), patience=patience)
        except TooSlow:
            return self.row.stopped.add(worker.peer)
        except Failure as failure:
            return self.fault(worker.peer, "failed", str(failure))
        if first is None:
            return
        self.firsts[worker] = first
        if first["ms"] < LONG_RUN_MS or not patience:
            self.timings[worker] = Timing(allocator=worker.allocator)
        else:
            self.row.peers[worker.peer] = Timing([first["ms"]], worker.allocator)
            self.row.run_once.add(worker.peer)
            worker.ask("unload")

    def round(self, number: int) -> None:
        # The order flips, so that a drift in the machine's speed favours nobody.
        order: list[Worker | Row] = [*self.timings, *self.rows]
        for entrant in order[:: -1 if number % 2 else 1]:
            if isinstance(entrant, Row):
                self.our_turn(entrant)
            else:
                self.peer_turn(entrant)
        if number == 0:
            self.keep_better_allocators()

    def our_turn(self, row: Row) -> None:
        ours = row.ours
        known = [timing.ms for timing in self.timings.values() if timing.rounds]
        expected = ours.ms if ours.rounds else min(known, default=TURN_MS)
        row.facts = self.ebbtide.time(self.name, self.samples_for(expected), row.deferred)
        ours.rounds.append(statistics.median(row.facts["samples_ms"]))

    def peer_turn(self, worker: Worker) -> None:
        timing = self.timings[worker]
        try:
            expected = timing.ms if timing.rounds else self.firsts[worker]["ms"]
            warming = 0 if runners.SIMULATED else min(MOST_SAMPLES, int(WARM_UP_MS / expected))
            samples = worker.ask("time", warming + self.samples_for(expected))
            timing.rounds.append(statistics.median(samples[warming:]))
        except Failure as failure:
            del self.timings[worker]
            self.fault(worker.peer, "failed", str(failure))

    def keep_better_allocators(self) -> None:
        for worker, timing in sorted(self.timings.items(), key=lambda entry: entry[1].ms):
            if self.row.peers.setdefault(worker.peer, timing) is not timing:
                del self.timings[worker]
                worker.ask("unload")

    def retire_stragglers(self) -> bool:
        """Ends the turns of peers that would leave the close ones few rounds. Says if it did."""
        fastest = min((timing.ms for timing in self.timings.values()), default=0.0)
        limit = max(STRAGGLER_MS, STRAGGLER_TIMES * fastest)
        stragglers = [worker for worker, timing in self.timings.items() if timing.ms > limit]
        for worker in stragglers:
            del self.timings[worker]
            worker.ask("unload")
        return bool(stragglers)

    def check_outputs(self) -> None:
        tolerance = TOLERANCES[self.row.facts["dtype"]]
        for worker, first in self.firsts.items():
            for key, most in [("difference", tolerance), ("with_dropout", DROPOUT_TOLERANCE)]:
                if not first.get(key, 0.0) <= most:
                    detail = f"{worker.peer} and ebbtide differ by {first[key]:.2g}, past {most:g}"
                    self.fault(worker.peer, "outputs differ", detail)
        checksums = [row.facts["checksum"] for row in self.rows]
        if self.ebbtide.device == "cpu" and checksums[0] != checksums[-1]:
            self.rows[-1].ours = Timing()
            self.fault("ebbtide", "outputs differ", f"eager and deferred give {checksums}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("filters", nargs="*", metavar="FILTER", help="a workload's name, or else part of names")
    add("--ebbtide", type=Path, metavar="PATH", help="the binary to time (default: build it)")
    add("--rust-peers", type=Path, metavar="PATH", help="benches/peers, built (default: build it)")
    add("--device", default="cpu", help="cpu (default), cuda or cuda:N")
    size = parser.add_mutually_exclusive_group().add_argument
    size("--large", action="store_true", help="sizes that fill a large GPU")
    size("--small", action="store_true", help="the same workloads, tiny, for the simulator")
    add("--targets", action="store_true", help="the workloads that have a target on a GPU")
    add("--peers", help=f"some of {','.join(TITLES)} (default: all, and on a GPU pytorch)")
    add("--rounds", type=positive, help=f"(default: up to {ROUNDS}, and on a GPU 1)")
    waiting = f"how long a peer on the CPU may take over its first runs (default: {PATIENCE})"
    add("--patience", type=positive, default=PATIENCE, metavar="SECONDS", help=waiting)
    add("--threads", type=positive, default=os.cpu_count(), help="(default: every core)")
    gguf_rows.add_arguments(parser)
    args = parser.parse_args()
    if not re.fullmatch(r"cpu|cuda(:\d+)?", args.device):
        parser.error(f"--device is cpu, cuda or cuda:N, not {args.device!r}")
    if args.targets and not (args.large or args.small):
        parser.error("--targets needs --large or --small")
    args.filters += list(TARGETS) if args.targets else []
    possible = list(TITLES) if args.device == "cpu" else PYTORCH_MODES
    usual = possible if args.device == "cpu" else ["pytorch"]
    chosen = args.peers.split(",") if args.peers else usual
    if not set(chosen) <= set(possible):
        parser.error(f"the peers on {args.device} are {','.join(possible)}, not {args.peers}")
    args.peers = [peer for peer in possible if peer in chosen]
    if args.device != "cpu":
        # A card's timings are steady, and each round opens it again for every workload.
        args.rounds = args.rounds or 1
    return args


def select(workloads: list[dict[str, str]], filters: list[str]) -> list[dict[str, str]]:
    names = [workload["name"] for workload in workloads]
    wanted = set() if filters else set(names)
    for text in filters:
        matches = [text] if text in names else [name for name in names if text in name]
        if not matches:
            raise Failure(f"no workload matches {text!r}; there are {', '.join(names)}")
        wanted.update(matches)
    return [workload for workload in workloads if workload["name"] in wanted]


def hire(args: argparse.Namespace) -> list[Worker]:
    if set(args.peers) & set(RUST_PEERS) and not args.rust_peers:
        args.rust_peers = runners.build(BENCHES / "peers/Cargo.toml", "--bin=ebbtide-peers")
    allocators = list(runners.ALLOCATORS) if args.device == "cpu" else ["default"]
    workers = []
    for peer in args.peers:
        if peer in RUST_PEERS:
            command = [str(args.rust_peers.absolute()), peer]
        else:
            command = runners.python_worker(peer, args.device, args.threads)
        # In the other workers, the compiler's or ONNX Runtime's threads would inherit one core.
        bound = peer == "pytorch" and args.device == "cpu"
        workers += [Worker(peer, allocator, command, bound) for allocator in allocators]
    return workers


def compare(args: argparse.Namespace, cleanup: ExitStack) -> Results:
    os.environ["RAYON_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(args.threads)
    # By default it is in the temporary folder, and compiling the models again takes minutes.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(BENCHES.parent / "target/torchinductor"))
    binary = args.ebbtide or runners.build_ebbtide("--bin=ebbtide", args.device)
    sizes = ["--large"] if args.large else ["--small"] if args.small else []
    ebbtide = Ebbtide(binary.absolute(), args.device, sizes)
    workloads = select(ebbtide.workloads(), args.filters)
    workers = hire(args)
    for worker in workers:
        cleanup.callback(worker.close)
    versions = {worker.peer: worker.ask("version") for worker in workers}
    if args.device == "cpu":
        limits = runners.cpu_limits(args.threads)
    else:
        limits = workers[0].ask("limits", 64 if args.small else 8192)
    hardware = runners.hardware(args.device)
    results = Results(hardware, args.threads, versions, limits, args.targets, args.patience)
    if runners.SIMULATED:
        print("No timing: CUDA is simulated and PyTorch is on the CPU. The figures mean nothing.\n")
    print(report.heading(results), flush=True)
    for facts in workloads:
        for row in Contest(facts, ebbtide, args.patience).run(workers, args.rounds):
            results.rows.append(row)
            print(report.table_row(results, row), flush=True)
    print(f"\n{report.summary(results)}".rstrip())
    return results


def main() -> None:
    args = parse_arguments()
    try:
        if args.gguf:
            return gguf_rows.compare(args)
        with ExitStack() as cleanup:
            results = compare(args, cleanup)
    except (Failure, OSError) as failure:
        sys.exit(f"compare.py: {failure}")
    if args.peers == list(TITLES) and not (args.filters or args.large or args.small):
        report.publish(results, BENCHES.parent / "docs/performance.md")
        print("Wrote docs/performance.md and its chart.")
    faulty = [row.facts["name"] for row in results.rows if row.faults and not row.deferred]
    if faulty:
        sys.exit(f"compare.py: a library failed or disagreed on {', '.join(faulty)}")


if __name__ == "__main__":
    main()
