"""Results as a Markdown table and a chart, and putting both into docs/performance.md."""

import math
import statistics
import textwrap
from pathlib import Path
from typing import Any

from results import FURTHER, PYTORCH_MODES, TARGETS, TITLES, Results, Row, Timing
from runners import SIMULATED

START, END = "<!-- benches/compare.py writes from here -->", "<!-- to here -->"
CHART = "performance.svg"
COLOURS = dict(zip(TITLES, ["#d55e00", "#e69f00", "#0072b2", "#009e73", "#cc79a7"], strict=True))
MARKERS = dict(zip(TITLES, "oPs^D", strict=True))


def number(value: float) -> str:
    """At least three significant digits."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}" if value else "0"


def line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def heading(results: Results) -> str:
    peers = ", ".join(f"{TITLES[peer]} {version}" for peer, version in results.versions.items())
    rates = (
        f"{number(rate / 1e9)} GFLOP/s in {of}" for of, rate in results.limits["flops"].items()
    )
    setting = (
        f"Milliseconds on {results.hardware} with {results.threads} threads, beside {peers}. "
        f"The measured limits are {', '.join(rates)} "
        f"and {number(results.limits['bytes'] / 1e9)} GB/s."
    )
    columns = ["ebbtide", *(TITLES[peer] for peer in results.versions)]
    columns += ["× PyTorch", "Target" if results.shows_targets else "× fastest peer"]
    columns.append("Share of limit")
    rule = ["---"] + ["---:"] * len(columns)
    return "\n".join([textwrap.fill(setting, 100), "", line(["Workload", *columns]), line(rule)])


def verdict(row: Row) -> str:
    target, ratio = TARGETS.get(row.facts["name"]), row.speedup("pytorch")
    if not target:
        return ""
    outcome = "no timing" if SIMULATED or not ratio else "met" if ratio >= target else "**missed**"
    return f"{target:.1f}: {outcome}"


def table_row(results: Results, row: Row) -> str:
    timings = {"ebbtide": row.ours} | row.peers
    best = min((timing.ms for timing in timings.values() if timing.rounds), default=None)

    def cell(library: str) -> str:
        timing = timings.get(library, Timing())
        if not timing.rounds:
            return "stopped" if library in row.stopped else row.faults.get(library, "")
        text = f"**{number(timing.ms)}**" if timing.ms == best else number(timing.ms)
        spread = f" ±{timing.spread:.0%}" if len(timing.rounds) > 1 else ""
        return text + spread + ("†" if timing.allocator == "keep" else "")

    cells = [row.label if row.deferred else f"{row.label}: {row.facts['description']}"]
    cells += map(cell, ["ebbtide", *results.versions])
    ratios = [row.speedup(*PYTORCH_MODES), row.speedup()]
    cells += (f"{ratio:.2f}" if ratio else "" for ratio in ratios)
    if results.shows_targets:
        cells[-1] = verdict(row)
    limit = row.limit_ms(results.limits) if row.ours.rounds else None
    cells.append(f"{limit / row.ours.ms:.0%}" if limit else "")
    return line(cells)


def mean_sentence(kind: str, ratios: list[float]) -> str:
    if len(ratios) < 2:
        return ""
    return (
        f"On the {len(ratios)} {kind}, ebbtide's speed is {statistics.geometric_mean(ratios):.2f} "
        f"times that of each row's fastest peer as a geometric mean, and {min(ratios):.2f} times "
        "at the least."
    )


def summary(results: Results) -> str:
    rated = [(row, ratio) for row in results.rows if (ratio := row.speedup())]
    single = [ratio for row, ratio in rated if row.is_single_kernel]
    further = [(row, r) for row, r in rated if row.facts["name"] in FURTHER and not row.deferred]
    names = ", ".join(row.label for row, _ in further)
    lost = [row.label for row, ratio in rated if ratio < 1]
    sentences = [
        mean_sentence("single kernels", single),
        mean_sentence(f"further rows ({names})", [ratio for _, ratio in further]),
        f"A peer is faster on {', '.join(lost)}." if lost else "",
        *(
            f"{TITLES[peer]} was stopped on {row.label}: its first runs had not ended after "
            f"{results.patience} s."
            for row in results.rows
            for peer in sorted(row.stopped)
            if not row.deferred
        ),
        *(
            f"{TITLES[peer]}'s time on {row.label} is that of its first run."
            for row in results.rows
            for peer in sorted(row.run_once)
            if not row.deferred
        ),
    ]
    return textwrap.fill(" ".join(filter(None, sentences)), 100)


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = results.rows
    figure = Figure(figsize=(8, 1.4 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for peer in results.versions:
        ratios = [row.speedup(peer) or math.nan for row in rows]
        style = {"color": COLOURS[peer], "marker": MARKERS[peer], "linestyle": "none"}
        axes.plot(ratios, range(len(rows)), label=TITLES[peer], **style)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("ebbtide's speed as a multiple of the peer's: right of the line it is faster")
    axes.set_yticks(range(len(rows)), [row.label.replace("`", "") for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(color="#e4e4e4")
    figure.legend(loc="outside upper center", ncols=len(results.versions), frameon=False)
    save(figure, path)


def save(figure: Any, path: Path) -> None:
    import matplotlib

    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ebbtide"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def publish(results: Results, page: Path) -> None:
    """Replaces the generated part of the page, and the chart beside it."""
    before, rest = page.read_text(encoding="utf-8").split(START)
    after = rest.split(END)[1]
    table = "\n".join([heading(results), *(table_row(results, row) for row in results.rows)])
    chart = f"![ebbtide's speed as a multiple of each peer's]({CHART})"
    generated = "\n\n".join([START, table, summary(results), chart, END])
    page.write_text(before + generated + after, encoding="utf-8")
    draw(results, page.with_name(CHART))
