"""`trunkline bench --model`: whole generations, beside transformers' own."""

from argparse import Namespace
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

import torch
from tqdm import tqdm
from transformers import GenerationConfig

from trunkline import _pretrained
from trunkline.bench import generation, report
from trunkline.bench.devices import BenchDevice
from trunkline.bench.files import UsageError
from trunkline.bench.generation import Job, Trial, make_job, run_trial
from trunkline.bench.options import SCENARIOS
from trunkline.bench.race import OURS

PREFIX_ONCE, STOCK = "prefix once", "stock"
WAYS = {
    OURS: generation.with_trunkline,
    PREFIX_ONCE: generation.with_prefix_once,
    STOCK: generation.with_stock,
}
DEFAULT_TOKENS = {"cpu": (4096, 32), "cuda": (8192, 128)}  # of the prefix, and new
# In half precision, two right computations drift apart through the layers.
ERROR_LIMITS = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.25}
MEMORY_SHARE = 0.6  # of the CPU's, where running out ends the process


@dataclass
class Figures:
    first_token_seconds: float
    token_seconds: float
    kv_bytes: int
    error: float
    """Against trunkline."""


@dataclass
class Outcome:
    name: str
    rows: int
    prompt_tokens: int
    new_tokens: int
    distinct_kv_bytes: int = 0
    figures: dict[str, Figures] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)


class ModelBench:
    def __init__(self, options: Namespace, device: BenchDevice) -> None:
        self._options, self._device = options, device
        prefix, new = DEFAULT_TOKENS[device.name.partition(":")[0]]
        self._prefix, self._new = options.prefix_tokens or prefix, options.new_tokens or new
        self._names = options.names or list(SCENARIOS)
        config = _pretrained.load_config(options.model, options.random_weights)
        self._limit = _pretrained.longest_sequence(config)
        torch.manual_seed(0)
        self._model = _pretrained.load_model(
            options.model, config, device.name, options.dtype, options.random_weights
        )
        # With no end token, and none of the model's own settings, all do the same work.
        self._model.generation_config = GenerationConfig(pad_token_id=0)  # type: ignore[no-untyped-call]
        self.outcomes: list[Outcome] = []

    def run(self) -> None:
        options, model = self._options, self._model
        jobs = {
            name: make_job(name, model, self._prefix, options.requests, self._new)
            for name in self._names
        }
        longest = max(job.stored_tokens for job in jobs.values())
        if self._limit and longest > self._limit:
            raise UsageError(
                f"{options.model} takes {self._limit:,} tokens, and this run needs {longest:,}. "
                "Lower --prefix-tokens or --new-tokens"
            )
        ways = [OURS] if options.no_peers else list(WAYS)
        try:
            for way in ways:
                run_trial(WAYS[way], model, make_job("doc-qa", model, 8, 2, 6))
            with tqdm(total=len(jobs), unit="scenario", leave=False) as progress:
                for name, job in jobs.items():
                    self.outcomes.append(self._measure(name, job, ways, progress))
                    progress.update()
        except (ValueError, TypeError) as refusal:
            raise UsageError(str(refusal)) from None

    def _measure(self, name: str, job: Job, ways: list[str], progress: Any) -> Outcome:
        outcome = Outcome(name, job.rows, job.prompts.shape[1], job.new_tokens)
        # With nothing shared, the baseline is stock.
        trials: dict[str, list[Trial]] = {
            way: [] for way in ways if job.shared_tokens or way != PREFIX_ONCE
        }
        for turn in range(self._options.rounds):
            for way in reversed(trials) if turn % 2 else trials:
                progress.set_description(f"{name}, {way}")
                if way == OURS or (trials[OURS] and way not in outcome.left_out):
                    self._take_turn(way, job, trials, outcome)
        for way, done in trials.items():
            if done:
                outcome.figures[way] = Figures(
                    median(trial.first_token_seconds for trial in done),
                    median(trial.token_seconds for trial in done),
                    done[0].kv_bytes,
                    trials[OURS][0].error(done[0]),
                )
        return outcome

    def _take_turn(
        self, way: str, job: Job, trials: dict[str, list[Trial]], outcome: Outcome
    ) -> None:
        if way != OURS and (reason := self._obstacle(way, job, trials[OURS][0])):
            outcome.left_out[way] = reason
            return
        try:
            trial = run_trial(WAYS[way], self._model, job)
        except (torch.OutOfMemoryError, MemoryError):
            outcome.left_out[way] = "it ran out of memory"
        else:
            trials[way].append(trial)
            if way == OURS:
                outcome.distinct_kv_bytes = trial.distinct_tokens * trial.token_bytes
        torch.cuda.empty_cache()  # trunkline's pages do not come from PyTorch's allocator

    def _obstacle(self, way: str, job: Job, ours: Trial) -> str | None:
        copies = job.rows * job.stored_tokens * ours.token_bytes
        if copies > self._device.memory_bytes * (MEMORY_SHARE if self._device.name == "cpu" else 1):
            return f"its {report.size(copies)} of KV do not fit"
        own = job.prompts.shape[1] - job.shared_tokens
        repeats = job.rows * job.prompts.shape[1] / (job.shared_tokens + len(job.prompts) * own)
        seconds = ours.first_token_seconds * repeats
        if way == STOCK and job.shared_tokens and seconds > self._options.patience:
            return f"its prefill would take about {seconds:,.0f} s, which is over --patience"
        return None

    @property
    def is_right(self) -> bool:
        return all(OURS in each.figures and not self._disputes(each) for each in self.outcomes)

    def _disputes(self, outcome: Outcome) -> list[str]:
        limit = ERROR_LIMITS[self._options.dtype]
        return [way for way, figures in outcome.figures.items() if not figures.error <= limit]

    def record(self) -> dict[str, Any]:
        return {
            "model": self._options.model,
            "random_weights": self._options.random_weights,
            "stock_attention": self._model.config._attn_implementation,
            "scenarios": [asdict(outcome) for outcome in self.outcomes],
        }

    def sections(self) -> list[str]:
        weights = "RANDOM weights" if self._options.random_weights else "its own weights"
        rows = [["", "first token", "per token", "peak KV", "/ distinct", "time per token / ours"]]
        notes = []
        for outcome in self.outcomes:
            name, shape = outcome.name, f"{outcome.rows} x {outcome.prompt_tokens:,}"
            rows += [[f"{name}, {shape}", *[""] * 5], *_rows(outcome)]
            notes += [f"{name}: {way} is left out: {why}." for way, why in outcome.left_out.items()]
            notes += [
                f"{name}: trunkline is WRONG, {outcome.figures[way].error:.1e} away from {way}."
                for way in self._disputes(outcome)
            ]
        errors = [figures.error for each in self.outcomes for figures in each.figures.values()]
        if self.is_right and any(len(each.figures) > 1 for each in self.outcomes):
            notes.append(f"The scores agree (worst relative error {max(errors):.1e}).")
        heading = (
            f"{self._options.model} with {weights}, and {self._new} new tokens. The baselines' "
            f"attention is {self._model.config._attn_implementation}."
        )
        return [heading, report.table(rows), *(["\n".join(notes)] if notes else [])]


def _rows(outcome: Outcome) -> list[list[str]]:
    return [
        [
            f"  {way}",
            f"{figures.first_token_seconds:.3f} s",
            report.duration(figures.token_seconds),
            report.size(figures.kv_bytes),
            f"{figures.kv_bytes / outcome.distinct_kv_bytes:.2f}x",
            f"{figures.token_seconds / outcome.figures[OURS].token_seconds:.2f}x",
        ]
        for way, figures in outcome.figures.items()
    ]
