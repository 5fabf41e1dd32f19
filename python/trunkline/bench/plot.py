"""Results as a chart: how close each contestant comes to the hardware's limit."""

import io
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from trunkline.bench.files import UsageError, writing
from trunkline.bench.race import CASCADE, DETERMINISTIC, OURS, PER_REQUEST, UNSHARED
from trunkline.bench.report import duration, saved_fraction
from trunkline.bench.result import Result

FORMATS = ("png", "svg", "pdf")
# The background is transparent, so these have to stand out from both white and black.
INK = "#767f8a"
BARS = {
    OURS: ("trunkline", "#1f7fe0"),
    UNSHARED: ("trunkline, share=False", "#8dbbe8"),
    DETERMINISTIC: ("trunkline, deterministic", "#1aa179"),
    CASCADE: ("PyTorch cascade", "#d98b0b"),
    PER_REQUEST: ("PyTorch per request", "#9a9fa6"),
}
STYLE: Any = {
    "font.size": 10,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "svg.fonttype": "none",  # text as text, which takes a fraction of the bytes of outlines
    "svg.hashsalt": "",  # the same results give the same file
    # Names come from users' files, and a dollar sign in one is not the start of a formula.
    "text.parse_math": False,
    "text.usetex": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
}
BAR_INCHES, MARGIN_INCHES, WIDTH_INCHES = 0.165, 1.1, 8.4
GAP = 0.9  # between workloads, in bars
CAPTION_COLUMNS = 125


def require_known_format(path: Path) -> None:
    if path.suffix[1:].lower() not in FORMATS:
        raise UsageError(f"cannot tell the format of {path}: end its name in .png, .svg or .pdf")


@matplotlib.rc_context(STYLE)
def save_plot(results: Sequence[Result], caption: str, path: Path) -> None:
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    bars = _draw_bars(axes, results)
    figure.set_size_inches(WIDTH_INCHES, MARGIN_INCHES + BAR_INCHES * bars)
    axes.set_xlim(0, max(axes.get_xlim()[1], 1.02))
    axes.set_xticks([0, 0.25, 0.5, 0.75, 1])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("Speed, as a share of the hardware's limit. Labels give the time of one layer.")
    axes.grid(axis="x", color=INK, alpha=0.25)
    axes.set(axisbelow=True, frame_on=False)
    axes.tick_params(length=0, pad=6)
    figure.legend(loc="outside upper center", ncols=len(BARS), frameon=False, handlelength=1)
    figure.supxlabel(textwrap.fill(caption, CAPTION_COLUMNS), fontsize=9)

    kind = path.suffix[1:].lower()
    chart = io.BytesIO()  # some of Matplotlib's writers do not survive a write that fails
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type")) if kind == "svg" else None
    figure.savefig(chart, format=kind, dpi=150, transparent=True, metadata=metadata)
    with writing(path):
        path.write_bytes(chart.getvalue())


def _draw_bars(axes: Axes, results: Sequence[Result]) -> float:
    """Returns their height, in bars."""
    rows: dict[str, list[tuple[float, float, str]]] = {name: [] for name in BARS}
    top, middles = 0.0, []
    for result in results:
        times = _times(result)
        for place, (name, seconds) in enumerate(times.items()):
            label = duration(seconds).replace("us", "µs")
            if name == OURS and (gain := result.ratios().get("over_best_peer")):
                label += f", {gain:.1f}x as fast as PyTorch"
            rows[name].append((top + place, result.floor_seconds / seconds, label))
        height = max(len(times), 2)  # the two lines of its title
        middles.append(top + (len(times) - 1) / 2)
        top += height + GAP
    for name, (legend, color) in BARS.items():
        if rows[name]:
            places, shares, labels = zip(*rows[name], strict=True)
            bars = axes.barh(places, shares, 0.82, color=color, label=legend, clip_on=False)
            weight = "bold" if name == OURS else None
            for text in axes.bar_label(bars, labels, padding=4, fontsize=9, weight=weight):
                text.set_verticalalignment("center_baseline")
    axes.set_yticks(middles, [_title(result) for result in results])
    axes.set_ylim(top - GAP, -1)
    return top


def _times(result: Result) -> dict[str, float]:
    """Where nothing is shared, share=False would show the same thing twice."""
    names = [name for name in BARS if name != UNSHARED or result.kv_bytes_saved]
    return {name: seconds for name in names if (seconds := result.seconds(name))}


def _title(result: Result) -> str:
    shared = f", {saved_fraction([result]):.0%} shared" if result.kv_bytes_saved else ""
    return f"{result.name}\nbatch {result.requests:,}{shared}"
