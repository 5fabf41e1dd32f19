"""The pages of all of a model's layers, and keeping them from one call to the next."""

import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

import trunkline as tl
from trunkline._paged_cache import Step
from trunkline.integrations.transformers._model import LayerShape, PackedModel

# A row wastes about a page: the copy of a shared one, and the end of its last. On the CPU, pages
# of 8 cost attention 3% at most.
CPU_PAGE_TOKENS, GPU_PAGE_TOKENS = 8, 16
# Growing copies the pool, and on a GPU captures the step again, so it must be rare.
LEAST_GROWTH_BYTES = 64 * 2**20
LEAST_GROWTH_ROW_TOKENS = 160


def _require_memory(size: int, device: torch.device) -> None:
    """The pages do not come from PyTorch's allocator, which keeps what it has once had."""
    if device.type == "cuda" and size > torch.cuda.mem_get_info(device)[0]:
        torch.cuda.empty_cache()
        if size > (free := torch.cuda.mem_get_info(device)[0]):
            raise torch.OutOfMemoryError(
                f"K and V need {size / 1e9:.1f} GB on {device}, which has {free / 1e9:.1f} GB "
                "free. Give fewer or shorter prompts."
            )


class Pool:
    """One `PagedCache` for each shape of layer. They get the same calls, so their tables agree."""

    def __init__(self, shapes: Sequence[LayerShape]) -> None:
        self.shapes = shapes
        self.page_tokens = CPU_PAGE_TOKENS if shapes[0].device.type == "cpu" else GPU_PAGE_TOKENS
        self._caches = {
            shape: tl.PagedCache(
                1,
                shape.kv_heads,
                shape.qk_dim,
                layers=layers,
                page_size=self.page_tokens,
                v_dim=shape.v_dim,
                dtype=shape.dtype,
                device=shape.device,
            )
            for shape, layers in Counter(shapes).items()
        }
        self._first = self._caches[shapes[0]]
        self._sequences: set[int] = set()
        self.page_bytes = sum(cache.page_bytes for cache in self._caches.values())
        self.peak_pages = self.prefilled_tokens = 0
        self._views: list[tuple[Tensor, Tensor]] = []

    @property
    def pages(self) -> int:
        return self._first.pages

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def views(self, layer: int) -> tuple[Tensor, Tensor]:
        """A layer's K and V, until the pool grows."""
        if not self._views:
            taken: Counter[LayerShape] = Counter()
            for shape in self.shapes:
                cache, index = self._caches[shape], taken[shape]
                self._views.append((cache.k_cache(index), cache.v_cache(index)))
                taken[shape] += 1
        return self._views[layer]

    def _each(self, method: str, *arguments: object) -> Any:
        results = [getattr(cache, method)(*arguments) for cache in self._caches.values()]
        return results[0]

    def make_room(self, now: int, later: int, rows: int) -> None:
        """For `now` more pages, and a part of the `later` ones that `rows` sequences may need."""
        needed = self._first.used_pages + now
        growth = max(
            needed // 4,
            LEAST_GROWTH_BYTES // self.page_bytes,
            rows * self.pages_for(LEAST_GROWTH_ROW_TOKENS),
        )
        if (total := needed + min(later, growth)) > self.pages:
            for shape, cache in self._caches.items():
                _require_memory(total * cache.page_bytes, shape.device)
                cache.reserve(total)
            self._views.clear()

    def add(self, tokens: Any) -> int:
        return self._own(self._each("add", tokens))

    def fork(self, seq: int, length: int | None = None) -> int:
        return self._own(self._each("fork", seq, length))

    def _own(self, seq: int) -> int:
        self._sequences.add(seq)
        return seq

    def length(self, seq: int) -> int:
        return self._first.length(seq)

    def extend(self, seqs: Sequence[int], count: int) -> Step:
        step: Step = self._each("extend", seqs, count)
        self.peak_pages = max(self.peak_pages, self._first.used_pages)
        return step

    def remember(self, seq: int, tokens: Any) -> None:
        self._each("remember", seq, tokens)

    def forget(self) -> None:
        self._each("forget")

    def reorder(self, seqs: Sequence[int], sources: Sequence[int]) -> None:
        self._each("reorder", seqs, sources)

    def free(self, seq: int) -> None:
        self._each("free", seq)
        self._sequences.remove(seq)

    def free_all(self) -> None:
        for seq in list(self._sequences):
            self.free(seq)


class PromptCache:
    """Keeps the K and V of prompts between calls of `generate`, which takes it as `cache=`.

    A later prompt that begins as an earlier one did is not prefilled again, to the last whole
    page. The cache grows only to what a single call needs, and then forgets the oldest prompts.
    A call that fails midway empties it, and so does a weight that was written in place. It belongs
    to one model: make a new one after any other change, such as a switch of adapters.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pool: Pool | None = None
        self._model: weakref.ref[Any] | None = None
        self._write_counts: list[int] = []

    @property
    def prefilled_tokens(self) -> int:
        """How many prompt tokens have gone through the model, over all calls."""
        return self._pool.prefilled_tokens if self._pool else 0

    @property
    def token_bytes(self) -> int:
        """Of one token's K and V, over all layers. It is 0 before the first call."""
        return self._pool.page_bytes // self._pool.page_tokens if self._pool else 0

    @property
    def peak_bytes(self) -> int:
        """Of the most pages that were in use at once."""
        return self._pool.peak_pages * self._pool.page_bytes if self._pool else 0

    @property
    def reserved_bytes(self) -> int:
        """Of all pages. On the CPU, those that were never used cost no memory."""
        return self._pool.pages * self._pool.page_bytes if self._pool else 0

    @contextmanager
    def _lend(self, model: PackedModel) -> Iterator[Pool]:
        with self._lock:
            if self._pool is None or self._model is None:
                self._pool, self._model = Pool(model.shapes), weakref.ref(model.model)
            if self._model() is not model.model or self._pool.shapes != model.shapes:
                raise ValueError(
                    "cache holds the prompts of another model, dtype or device. "
                    "Pass a new PromptCache()."
                )
            if model.write_counts != self._write_counts:
                self._pool.forget()
                self._write_counts = model.write_counts
            # A call that fails may leave pages half written, so only one that ends gives it back.
            pool, self._pool = self._pool, None
            yield pool
            pool.free_all()
            self._pool = pool
