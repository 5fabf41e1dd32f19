"""Three ways to generate with one model, and what each costs. Importing this needs transformers."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer

from trunkline.integrations.transformers import PromptCache, generate

QUESTION_TOKENS = 24
UNSHARED_TOKENS = 128
MOST_BEAMS = 8


@dataclass(frozen=True)
class Job:
    prompts: Tensor
    shared_tokens: int
    """How many of their first tokens all rows have in common."""
    search: dict[str, Any]
    new_tokens: int

    @property
    def rows(self) -> int:
        return len(self.prompts) * int(self.search.get("num_return_sequences", 1))

    @property
    def stored_tokens(self) -> int:
        """Of each row, at the end."""
        return self.prompts.shape[1] + self.new_tokens - 1


def make_job(name: str, model: Any, prefix: int, requests: int, new_tokens: int) -> Job:
    """Speed does not depend on the words, so the prompts are random tokens."""
    generator = torch.Generator().manual_seed(0)
    vocabulary = model.get_input_embeddings().weight.shape[0]

    def tokens(rows: int, length: int) -> Tensor:
        return torch.randint(vocabulary, (rows, length), generator=generator).to(model.device)

    if name in ("unshared", "single"):
        rows, length = (1, QUESTION_TOKENS) if name == "single" else (requests, UNSHARED_TOKENS)
        return Job(tokens(rows, length), 0, {}, new_tokens)
    rows = requests if name == "doc-qa" else 1
    prompts = torch.cat([tokens(1, prefix).expand(rows, -1), tokens(rows, QUESTION_TOKENS)], 1)
    if name == "doc-qa":
        return Job(prompts, prefix, {}, new_tokens)
    beams = min(requests, MOST_BEAMS)
    search = {
        "best-of-n": {"do_sample": True, "num_return_sequences": requests},
        "beams": {"num_beams": beams, "num_return_sequences": beams},
    }
    return Job(prompts, prompts.shape[1] - 1, search[name], new_tokens)


class _Copies(DynamicLayer):  # type: ignore[no-untyped-call]
    """A prefix, copied for each row into buffers that have room for all that follows.

    transformers' own cache copies all of K and V again at each step, and again to reorder beams.
    """

    def __init__(self, prefix: Any, job: Job) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._prefix_tokens, self.is_initialized = job.shared_tokens, True
        self._buffers = [
            x.new_empty(job.rows, x.shape[1], job.stored_tokens, x.shape[3])
            for x in (prefix.keys, prefix.values)
        ]
        self._length = 0
        self.update(prefix.keys, prefix.values)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        start, self._length = self._length, self._length + key_states.shape[2]
        for buffer, new in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[:, :, start : self._length] = new
        self.keys, self.values = (buffer[:, :, : self._length] for buffer in self._buffers)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for buffer in self._buffers:
            own = buffer[:, :, self._prefix_tokens : self._length]
            own.copy_(own[beam_idx])


def _dense_bytes(cache: Any) -> int:
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


def with_trunkline(model: Any, job: Job, arguments: dict[str, Any]) -> tuple[Any, int]:
    """Like the next two, returns the result and the most bytes of KV."""
    cache = PromptCache()
    result = generate(model, job.prompts, cache=cache, **arguments)
    return result, cache.peak_bytes if model.device.type == "cpu" else cache.reserved_bytes


def with_prefix_once(model: Any, job: Job, arguments: dict[str, Any]) -> tuple[Any, int]:
    prefix = DynamicCache()
    with torch.no_grad():
        model.base_model(job.prompts[:1, : job.shared_tokens], cache=prefix, use_cache=True)
    cache = Cache(layers=[_Copies(layer, job) for layer in prefix.layers])
    del prefix
    return model.generate(job.prompts, cache=cache, **arguments), _dense_bytes(cache)


def with_stock(model: Any, job: Job, arguments: dict[str, Any]) -> tuple[Any, int]:
    result = model.generate(job.prompts, **arguments)
    return result, _dense_bytes(result.cache)


Way = Callable[[Any, Job, dict[str, Any]], tuple[Any, int]]


@dataclass(frozen=True)
class Trial:
    first_token_seconds: float
    token_seconds: float
    kv_bytes: int
    distinct_tokens: int
    token_bytes: int
    """Only trunkline tells it."""
    first_tokens: Tensor
    scores: Tensor
    """[2, rows, vocabulary], of the prefill and of the first step."""

    def error(self, other: "Trial") -> float:
        """Rounding may change the first token, and then a row's next scores do not compare."""
        rows = self.first_tokens == other.first_tokens
        ours, theirs = (torch.cat([x[0], x[1, rows]]) for x in (self.scores, other.scores))
        return float((ours - theirs).norm() / theirs.norm())


def run_trial(way: Way, model: Any, job: Job) -> Trial:
    times: list[float] = []
    first_scores = []

    def note(ids: Tensor, scores: Tensor) -> Tensor:
        if scores.is_cuda:
            torch.cuda.synchronize(scores.device)
        times.append(time.perf_counter())
        if len(times) <= 2:
            first_scores.append((ids[:, -1].clone(), scores.clone()))
        return scores

    arguments = job.search | {
        "attention_mask": torch.ones_like(job.prompts),
        "max_new_tokens": job.new_tokens,
        "logits_processor": [note],
        "return_dict_in_generate": True,
    }
    torch.manual_seed(0)
    start = time.perf_counter()
    result, kv_bytes = way(model, job, arguments)
    (_, of_prefill), (first_tokens, of_step) = first_scores
    return Trial(
        first_token_seconds=times[0] - start,
        token_seconds=(times[-1] - times[0]) / (len(times) - 1),
        kv_bytes=kv_bytes,
        distinct_tokens=_distinct_tokens(result.sequences[:, :-1]),
        token_bytes=result.cache.token_bytes if isinstance(result.cache, PromptCache) else 0,
        first_tokens=first_tokens,
        scores=torch.stack([of_prefill, of_step]),
    )


def _distinct_tokens(sequences: Tensor) -> int:
    """Each sequence, in sorted order, adds what it does not share with the one before."""
    rows = torch.tensor(sorted(sequences.tolist()))
    return rows.numel() - int((rows[1:] == rows[:-1]).cumprod(1).sum())
