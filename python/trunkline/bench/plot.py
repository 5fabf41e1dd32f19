"""Results as a chart: each contestant's time, in units of the floor."""

import io
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from trunkline.bench.files import UsageError, writing
from trunkline.bench.measure import Result
from trunkline.bench.race import CASCADE, DETERMINISTIC, OURS, PER_REQUEST, UNSHARED
from trunkline.bench.report import duration

BARS = {
    OURS: ("trunkline", "#0072b2"),
    UNSHARED: ("trunkline, share=False", "#8cc7ec"),
    DETERMINISTIC: ("trunkline, deterministic", "#009e73"),
    CASCADE: ("PyTorch cascade", "#e69f00"),
    PER_REQUEST: ("PyTorch per request", "#999999"),
}


def require_known_format(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise UsageError(f"cannot tell the format of {path}: end its name in .png, .svg or .pdf")


# Names come from users' files, and a dollar sign in one is not the start of a formula.
@matplotlib.rc_context({"text.parse_math": False, "text.usetex": False})
def save_plot(results: Sequence[Result], title: str, path: Path) -> None:
    shown = [[name for name in BARS if result.seconds(name)] for result in results]
    slots = max(map(len, shown)) + 1
    figure = Figure(figsize=(9, 1.8 + 0.17 * slots * len(results)), layout="constrained")
    axes = figure.subplots()
    for name, (label, color) in BARS.items():
        places, lengths, times = [], [], []
        for row, (result, names) in enumerate(zip(results, shown, strict=True)):
            if seconds := result.seconds(name):
                places.append(row + (names.index(name) - (len(names) - 1) / 2) / slots)
                lengths.append(seconds / result.floor_seconds)
                times.append(duration(seconds))
        if places:
            bars = axes.barh(places, lengths, 0.9 / slots, color=color, label=label)
            axes.bar_label(bars, times, padding=3, fontsize=8)
    axes.axvline(1, color="black", linestyle="--", linewidth=1, label="floor")
    axes.set_yticks(range(len(results)), [result.name for result in results])
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_xlabel("time / floor (shorter is better)")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.legend(loc="outside lower center", ncols=len(BARS) + 1, frameon=False, fontsize=9)
    chart = io.BytesIO()  # some of Matplotlib's writers do not survive a write that fails
    figure.savefig(chart, format=path.suffix[1:].lower(), dpi=150)
    with writing(path):
        path.write_bytes(chart.getvalue())
