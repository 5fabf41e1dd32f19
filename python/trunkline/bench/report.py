"""Results as text."""

import statistics
from collections.abc import Sequence

from trunkline.bench.devices import Limits
from trunkline.bench.race import DETERMINISTIC, INTERFACES, OURS, PEERS, PUBLIC_ATTENTION, UNSHARED
from trunkline.bench.result import Result

WORST_SHOWN = 10
SHORTEST_SECONDS = 50e-6  # below this, a call's fixed cost hides its kernel
CONTESTANTS = (OURS, UNSHARED, DETERMINISTIC, *PEERS, *INTERFACES)
RATIO_TITLES = {
    "to_floor": ("time /", "floor"),
    "over_unshared": ("gain over", UNSHARED),
    "over_deterministic": ("gain over", DETERMINISTIC),
    "over_best_peer": ("gain over", "best peer"),
    "over_per_request": ("gain over", "per request"),
}


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def size(count: float) -> str:
    for unit, scale in {"GB": 1e9, "MB": 1e6}.items():
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count / 1e3:.1f} kB"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligns the first column left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def by_suite(results: Sequence[Result]) -> dict[str, list[Result]]:
    suites: dict[str, list[Result]] = {}
    for result in results:
        suites.setdefault(result.suite, []).append(result)
    return suites


def _ratio_columns(results: Sequence[Result]) -> dict[str, list[float]]:
    """Each ratio, from the results that have it."""
    ratios = [result.ratios() for result in results]
    columns = {key: [row[key] for row in ratios if key in row] for key in RATIO_TITLES}
    return {key: values for key, values in columns.items() if values}


def geometric_means(results: Sequence[Result]) -> dict[str, float]:
    return {key: statistics.geometric_mean(x) for key, x in _ratio_columns(results).items()}


def worst_ratios(results: Sequence[Result]) -> dict[str, float]:
    return {
        key: max(x) if key == "to_floor" else min(x) for key, x in _ratio_columns(results).items()
    }


def sections(results: Sequence[Result]) -> list[str]:
    parts = (times_table, ratios_table, interfaces_table, footnotes)
    return [text for part in parts if results and (text := part(results))]


def times_table(results: Sequence[Result]) -> str:
    names = [name for name in CONTESTANTS if any(name in result.timings for result in results)]
    rows = [["time per layer", "batch", "floor", *map(_title, names), "planning"]]
    for result in results:
        times = [_time_cell(result, name) for name in names]
        floor = duration(result.floor_seconds)
        planning = "-" if result.planning_seconds is None else duration(result.planning_seconds)
        rows.append([result.name, str(result.requests), floor, *times, planning])
    return table(rows)


def ratios_table(results: Sequence[Result]) -> str:
    keys = list(geometric_means(results))

    def cells(ratios: dict[str, float]) -> list[str]:
        return [f"{ratios[key]:.2f}x" if key in ratios else "-" for key in keys]

    rows = [
        ["", "KV bytes", *(RATIO_TITLES[key][0] for key in keys)],
        ["trunkline", "saved", *(RATIO_TITLES[key][1] for key in keys)],
    ]
    for suite, members in by_suite(results).items():
        rows += [[r.name, f"{saved_fraction([r]):.1%}", *cells(r.ratios())] for r in members]
        if len(members) > 1:
            rows.append([f"geometric mean, {suite}", "", *cells(geometric_means(members))])
            rows.append([f"worst, {suite}", "", *cells(worst_ratios(members))])
    return table(rows)


def interfaces_table(results: Sequence[Result]) -> str:
    """Each interface's time beside that of trunkline's own column. Empty if there is none."""
    rows = [["interface", "workloads", "median added", "median ratio", "worst ratio", "on"]]
    for name in INTERFACES:
        times = [(r.seconds(name), r.seconds(OURS), r.name) for r in results]
        if pairs := [(it, ours, on) for it, ours, on in times if it and ours]:
            added = statistics.median(it - ours for it, ours, _ in pairs)
            ratio = statistics.median(it / ours for it, ours, _ in pairs)
            worst, on = max((it / ours, on) for it, ours, on in pairs)
            rows.append(
                [name, str(len(pairs)), duration(added), f"{ratio:.2f}x", f"{worst:.2f}x", on]
            )
    return table(rows) if rows[1:] else ""


def worst_tables(results: Sequence[Result]) -> list[str]:
    """A table of those that are furthest from the floor, and one of those that gain least."""
    long = [result for result in results if (result.seconds(OURS) or 0) > SHORTEST_SECONDS]
    furthest = f"Furthest from the floor, of those over {duration(SHORTEST_SECONDS)}"
    rankings = {
        furthest: _ranked(long, "to_floor")[::-1],
        "Least gain over the best peer": _ranked(results, "over_best_peer"),
    }
    return [
        table([[title, ""], *([name, f"{ratio:.2f}x"] for ratio, name in rows[:WORST_SHOWN])])
        for title, rows in rankings.items()
        if rows
    ]


def _ranked(results: Sequence[Result], key: str) -> list[tuple[float, str]]:
    return sorted(
        (result.ratios()[key], result.name) for result in results if key in result.ratios()
    )


def saved_fraction(results: Sequence[Result]) -> float:
    saved = sum(result.kv_bytes_saved for result in results)
    return saved / (saved + sum(result.kv_bytes_read for result in results))


def footnotes(results: Sequence[Result]) -> str:
    limits = Limits.best([result.limits for result in results])
    lines = [
        f"Limits: up to {limits.bytes_per_second / 1e9:,.0f} GB/s "
        f"and {limits.flops_per_second / 1e9:,.0f} GFLOP/s."
    ]
    wrong = []
    for result in results:
        for name, reason in result.left_out.items():
            lines.append(f"{result.name}: {_title(name)} is left out: {reason}")
        for name, timing in result.timings.items():
            if timing.kernel == PUBLIC_ATTENTION:
                lines.append(
                    f"{result.name}: torch {name} is {timing.kernel}, which may be unfused."
                )
            if not timing.correct:
                wrong.append(f"{result.name}: {name} is WRONG, with an error of {timing.error:.1e}")
    worst = max(timing.error for result in results for timing in result.timings.values())
    verdict = wrong or [f"Every timed output matches fp64 (worst relative error {worst:.1e})."]
    return "\n".join(lines + verdict)


def _title(contestant: str) -> str:
    return f"torch {contestant}" if contestant in PEERS else contestant


def _time_cell(result: Result, name: str) -> str:
    if not (timing := result.timings.get(name)):
        return "-"
    if not timing.correct:
        return "WRONG"
    short_dtype = timing.dtype.replace("bfloat", "bf").replace("float", "fp")
    return duration(timing.seconds) + (f" {short_dtype}" if name in PEERS else "")
