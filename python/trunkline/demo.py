"""`trunkline demo`: one decode step of a batch with shared prefixes, checked and timed."""

import textwrap

from trunkline.bench.decode import Decode, enter_decode
from trunkline.bench.devices import Cpu, Gpu, usable_gpus
from trunkline.bench.forest import Forest
from trunkline.bench.race import OURS, UNSHARED, race
from trunkline.bench.report import duration, size, table
from trunkline.bench.values import TOLERANCES
from trunkline.bench.workloads import Heads, requests_of

PROMPT_TOKENS, DOCUMENTS, DOCUMENT_TOKENS, QUESTIONS = 2048, 3, 1024, 12
TREE = [[1, PROMPT_TOKENS], [DOCUMENTS, DOCUMENT_TOKENS], [QUESTIONS, 32, 160]]


def demo() -> int:
    gpus = usable_gpus()
    device = Gpu(gpus[0]) if gpus else Cpu()
    case = Decode(Forest(requests_of([TREE])), Heads(), "bfloat16")
    story = (
        f"{case.forest.requests} requests each decode one token. All start with the same system "
        f"prompt of {PROMPT_TOKENS:,} tokens, go on with one of {DOCUMENTS} documents of "
        f"{DOCUMENT_TOKENS:,} tokens, and end in a question of their own. The cache is "
        f"{case.dtype} in shuffled pages of {case.forest.page_tokens}, with {case.heads}."
    )
    print(f"Running on {device.description}\n\n{textwrap.fill(story, 88)}\n")

    plan, contestants = enter_decode(case, device)
    print("From the block table alone, the planner finds:\n")
    print(textwrap.indent(str(plan).rstrip(), "  "), end="\n\n", flush=True)

    timings = race(case, contestants, rounds=3)
    read, saved = plan.stats.kv_bytes_read, plan.stats.kv_bytes_saved
    rows = [["", "KV read", "time", "error against fp64"]]
    for label, name, kv_bytes in (
        ("without sharing", UNSHARED, read + saved),
        ("with sharing", OURS, read),
    ):
        timing = timings[name]
        rows.append([label, size(kv_bytes), duration(timing.seconds), f"{timing.error:.1e}"])
    print(textwrap.indent(table(rows), "  "), end="\n\n")

    if not all(timing.correct for timing in timings.values()):
        print(f"WRONG: the error should be at most {TOLERANCES[case.dtype]:.0e}.")
        return 1
    speedup = timings[UNSHARED].seconds / timings[OURS].seconds
    print(
        f"Both match fp64. Sharing saves {size(saved)} of reads "
        f"and runs {speedup:.1f}x as fast.\n"
        "`trunkline bench` compares with PyTorch, and `--trace FILE` replays your own traffic."
    )
    return 0
