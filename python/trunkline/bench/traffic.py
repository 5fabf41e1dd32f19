"""`trunkline bench --trace`: replays a trace, and measures some of its steps."""

import textwrap
from dataclasses import asdict

from trunkline.bench import report
from trunkline.bench.decode import require_supported
from trunkline.bench.files import UsageError
from trunkline.bench.forest import PAGE_TOKENS
from trunkline.bench.race import OURS, UNSHARED, CannotRun
from trunkline.bench.replay import Engine, Replay
from trunkline.bench.run import Run
from trunkline.bench.trace import read_trace
from trunkline.bench.values import DTYPES
from trunkline.bench.workloads import Workload


def measure_trace(run: Run) -> list[str]:
    options, heads = run.options, run.options.heads
    try:
        require_supported(heads, options.dtype, run.device)
    except CannotRun as reason:
        shape = f"{heads.q_heads},{heads.kv_heads},{heads.qk_dim}"
        raise UsageError(f"cannot run --heads {shape} in {options.dtype}: {reason}") from None
    token_bytes = heads.values_per_token * DTYPES[options.dtype].itemsize
    page_tokens = options.page_size or PAGE_TOKENS
    engine = Engine(
        options.memory // token_bytes, options.max_batch, options.block_tokens, page_tokens
    )
    replay = Replay(read_trace(options.trace, options.block_tokens), engine)
    summary = replay.summary
    if not summary.steps:
        raise UsageError(
            f"no request of {options.trace} fits in --memory {report.size(options.memory)}"
            if summary.too_large
            else f"no request of {options.trace} has output tokens to decode"
        )
    assumptions = (
        f"Assumed: {report.size(options.memory)} of KV for one layer ({engine.capacity_tokens:,} "
        f"tokens at {heads}), and at most {engine.max_batch} requests a step. The engine is never "
        "idle: it admits requests in order of arrival while their distinct KV and whole output "
        f"fit. Equal hash ids share their {engine.block_tokens} tokens; a partial last block is "
        "private. Only decode attention is timed, on random values."
    )
    totals = (
        f"Requests: {summary.requests:,}, of which {summary.too_large:,} can never fit and "
        f"{summary.without_output:,} have no output; those are left out.\n"
        f"Replay: {summary.steps:,} decode steps, with batches of {summary.mean_batch:.1f} on "
        f"average and {summary.max_batch} at most.\n"
        f"Sharing can save {summary.shared_fraction:.1%} of the KV bytes of the whole replay."
    )
    steps = replay.sample_steps(options.steps)
    batches = [Workload(f"step {s:,}", "trace", heads, replay.batch_at(s)) for s in steps]
    sections = [textwrap.fill(assumptions, 100), totals, *run.measure_all(batches)]

    trace = {"memory_bytes": options.memory, "heads": asdict(heads), "engine": asdict(engine)}
    run.record["trace"] = trace | {"file": str(options.trace), "replay": asdict(summary)}
    if right := [r for r in run.results if r.is_right]:
        # Steps are sampled evenly, so their total time stands for that of the replay.
        shared, unshared = (
            sum(r.timings[name].seconds for r in right) for name in (OURS, UNSHARED)
        )
        run.record["trace"]["speedup"] = unshared / shared
        sections.append(
            f"Speed-up from sharing: {unshared / shared:.2f}x over the timed steps, "
            f"in which it saved {report.saved_fraction(right):.1%} of the KV bytes."
        )
    return sections
