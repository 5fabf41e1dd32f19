"""The options of `trunkline bench`."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from trunkline.bench.files import UsageError
from trunkline.bench.forest import PAGE_TOKENS
from trunkline.bench.race import INTERFACES
from trunkline.bench.sweep import KINDS
from trunkline.bench.values import DTYPES
from trunkline.bench.workloads import Heads

MAX_PAGE_TOKENS = 65_536
TRACE_DEFAULTS: dict[str, object] = {
    "memory": 2 * 10**9,
    "steps": 8,
    "max_batch": 256,
    "heads": Heads(),
    "block_tokens": 512,
}
MODEL_DEFAULTS: dict[str, object] = {
    "random_weights": False,
    "requests": 32,
    "prefix_tokens": None,  # these two depend on the device
    "new_tokens": None,
    "patience": 120,
}
SWEEP_DEFAULTS: dict[str, object] = {"seed": 1, "kind": KINDS, "draw": None}
THROUGH_HELP = f"also time these interfaces, or all: {', '.join(INTERFACES)}"
EXCLUDES = {
    "planning": "plot through",
    "sweep": "dtype page_size",  # which it draws
    "draw": "kind",
    "model": "plot page_size batch_invariant fallback through",
    "through": "batch_invariant fallback",
    "saved": "json device dtype threads isa gpu_kernel fallback batch_invariant page_size through "
    "rounds no_peers",
}
"""For an option, those that it would ignore."""
SCENARIOS = ("doc-qa", "best-of-n", "beams", "unshared", "single")


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group(
        "what to measure (default: the suites for the device)"
    ).add_argument
    add("names", nargs="*", metavar="NAME", help="workloads, or scenarios of --model, to run")
    add("--suite", action="append", default=[], help="run a whole suite; may be repeated")
    add("--workloads", type=Path, metavar="FILE", help="take the workloads from this JSON file")
    add("--trace", type=Path, metavar="FILE", help="replay a Mooncake trace (.jsonl or .jsonl.gz)")
    add("--sweep", type=positive, nargs="?", const=60, metavar="N", help="random shapes (N: 60)")
    add("--saved", type=Path, metavar="FILE", help="report or plot what --json wrote earlier")
    add("--planning", action="store_true", help="measure planning and the overhead of a call")
    add("--model", metavar="NAME", help="time whole generations with this transformers model")

    add = parser.add_argument_group("how").add_argument
    add("--device", type=device_name, help="cpu, cuda or cuda:N (default: the best present)")
    add("--dtype", choices=DTYPES, help="default: bfloat16, or float32 for a model on the CPU")
    add("--threads", type=positive, metavar="N", help="CPU threads, for PyTorch too")
    add("--isa", help="a CPU instruction set that `trunkline info` lists")
    add("--gpu-kernel", choices=["sm80"], help="use this kernel on Hopper too")
    add("--fallback", action="store_true", help="on the CPU, time the path of other accelerators")
    add("--batch-invariant", action="store_true", help="plan with batch_invariant=True")
    add("--page-size", type=_page, metavar="N", help="tokens per page (default: the workload's)")
    add("--through", nargs="*", choices=INTERFACES, metavar="NAME", help=THROUGH_HELP)
    add("--rounds", type=positive, metavar="N", help="turns each (default: 7; sweep: 2; model: 1)")
    add("--no-peers", action="store_true", help="leave PyTorch's kernels, or the baselines, out")

    add = parser.add_argument_group("with --sweep").add_argument
    add("--seed", type=positive, metavar="N", help="default: 1")
    add("--kind", nargs="+", choices=KINDS, help="draw only these kinds")
    add("--draw", nargs="+", type=positive, metavar="N", help="run only the draws of these numbers")

    add = parser.add_argument_group("with --trace").add_argument
    add("--memory", type=_bytes, metavar="SIZE", help="KV budget of one layer (default: 2GB)")
    add("--steps", type=positive, metavar="N", help="decode steps to time (default: 8)")
    add("--max-batch", type=positive, metavar="N", help="requests per step (default: 256)")
    add("--heads", type=_heads, metavar="Q,KV,DIM", help="head shape (default: 32,8,128)")
    add("--block-tokens", type=positive, metavar="N", help="tokens per hash id (default: 512)")

    add = parser.add_argument_group(f"with --model ({', '.join(SCENARIOS)})").add_argument
    add("--random-weights", action="store_true", default=None, help="load only the architecture")
    add("--requests", type=positive, metavar="N", help="questions or samples (default: 32)")
    add("--prefix-tokens", type=positive, metavar="N", help="default: 4096, or 8192 on a GPU")
    add("--new-tokens", type=positive, metavar="N", help="default: 32, or 128 on a GPU")
    add("--patience", type=positive, metavar="S", help="longest prefill of stock (default: 120)")

    add = parser.add_argument_group("output").add_argument
    add("--json", type=Path, metavar="FILE", help="write all figures")
    add("--plot", type=Path, metavar="FILE", help="draw a chart (.png, .svg or .pdf)")


def settle(options: Namespace) -> None:
    """Rejects options that would be ignored, and fills in the defaults of each mode."""
    modes = {
        "--trace": options.trace,
        "--sweep": options.sweep,
        "--planning": options.planning,
        "--model": options.model,
        "--saved": options.saved,
        "a choice of workloads": (options.names and not (options.model or options.saved))
        or options.suite
        or options.workloads,
    }
    if len(chosen := [mode for mode, given in modes.items() if given]) > 1:
        raise UsageError(f"{chosen[0]} cannot be combined with {chosen[1]}")
    for name, others in EXCLUDES.items():
        for other in others.split():
            if _is_given(options, name) and _is_given(options, other):
                raise UsageError(f"{_flag(other)} cannot be combined with {_flag(name)}")
    if options.gpu_kernel and options.device == "cpu":
        raise UsageError("--gpu-kernel cannot be combined with --device cpu")
    if options.fallback and (options.gpu_kernel or options.device not in (None, "cpu")):
        raise UsageError("--fallback is timed only on the CPU")
    if options.gpu_kernel:
        options.device = options.device or "cuda"
    of_modes = {"--trace": TRACE_DEFAULTS, "--model": MODEL_DEFAULTS, "--sweep": SWEEP_DEFAULTS}
    for mode, defaults in of_modes.items():
        for name, default in defaults.items():
            if getattr(options, name) is None:
                setattr(options, name, default)
            elif not modes[mode]:
                raise UsageError(f"{_flag(name)} needs {mode}")
    if options.model:
        _settle_model(options)
    else:
        options.dtype = options.dtype or "bfloat16"
        options.rounds = options.rounds or (2 if options.sweep else 7)
    if options.trace and options.block_tokens % (page := options.page_size or PAGE_TOKENS):
        raise UsageError(
            f"--block-tokens must be a multiple of the page size {page}, not {options.block_tokens}"
        )


def _is_given(options: Namespace, name: str) -> bool:
    return getattr(options, name) not in (None, False)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _settle_model(options: Namespace) -> None:
    options.rounds = options.rounds or 1
    for name in options.names:
        if name not in SCENARIOS:
            raise UsageError(f"no scenario is named {name!r}; try {', '.join(SCENARIOS)}")
    if options.new_tokens == 1:
        raise UsageError("--new-tokens must be 2 or more, to time a step")


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise ArgumentTypeError(f"expected a whole number from 1 to 2^31 - 1, not {text!r}")
    return int(text)


def _page(text: str) -> int:
    if positive(text) > MAX_PAGE_TOKENS:
        raise ArgumentTypeError(f"expected at most {MAX_PAGE_TOKENS:,} tokens, not {text}")
    return int(text)


def _bytes(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt])(i?)b?", text.lower())):
        raise ArgumentTypeError(f"expected a size such as 500MB, 2GB or 1.5GiB, not {text!r}")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1))


def _heads(text: str) -> Heads:
    if text.count(",") != 2:
        raise ArgumentTypeError(f"expected query heads, KV heads and dim as 32,8,128, not {text!r}")
    q_heads, kv_heads, dim = (positive(part.strip()) for part in text.split(","))
    return Heads(q_heads, kv_heads, dim, dim)


def device_name(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text):
        raise ArgumentTypeError(f"expected cpu, cuda or cuda:N, not {text!r}")
    return text
