"""transformers' continuous batching (`generate_batch`) for models whose attention is ours.

transformers admits only its own attention functions there, and its cache hands them a gathered copy
of every request's K and V. It has no hook for either, so `register` wraps its methods. For other
models the wrappers do nothing.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    PagedAttentionCache,
)
from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import trunkline as tl
from trunkline.integrations.transformers._forward import score_options, token_major

_NAME = "trunkline"
_GROUP = "trunkline_group"  # the keyword by which a layer's `update` reaches its attention
_USE_ANOTHER = 'For continuous batching, load the model with attn_implementation="sdpa".'


class _Group:
    """One step of the layers that have one allocator, and so one table and one mask."""

    def __init__(self, allocator: Any, batch: dict[str, Any]) -> None:
        self._allocator, self._batch = allocator, batch
        self._reads: Tensor = batch["read_index"][allocator.index]
        self._writes: Tensor = batch["write_index"][allocator.index]
        self._starts: Tensor = batch["cu_seq_lens_k"][allocator.layer_type]
        self._window: int | None = getattr(allocator, "sliding_window", None)
        # A latent is not among these, since the model expands it before attention.
        self._views: dict[int, tuple[Tensor, Tensor]] = getattr(allocator, "_kv_page_views", {})
        # A window's cache is a ring, where one new token can overwrite what another still sees.
        may_write_first = self._window is None or batch["max_length_q"] == 1
        self._reads_in_place = bool(self._views and may_write_first and len(self._reads))
        # In a ring, a request's first key may lie anywhere in a page.
        self._page_size: int = allocator.tokens_per_page if self._window is None else 1
        # Each layer's view starts later in the pool than the last, but a plan is for one shape.
        self._pages = min((len(k) for k, _ in self._views.values()), default=0)
        self._plans: dict[object, tl.Plan] = {}

    def update(self, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, ...]:
        """Writes the new tokens. Gives the pool's pages or, failing that, a gathered copy."""
        reads = self._reads[:0] if self._reads_in_place else self._reads
        new = key[0].transpose(0, 1), value[0].transpose(0, 1)
        gathered = self._allocator.update(*new, layer, reads, self._writes)
        if not self._reads_in_place:
            return tuple(x.transpose(0, 1)[None] for x in gathered)
        return tuple(
            x[: self._pages].view(-1, self._page_size, *x.shape[2:]).transpose(1, 2)
            for x in self._views[layer]
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(self, module: nn.Module, layer: tuple[Tensor, ...], options: dict[str, Any]) -> Any:
        q, k, v = layer
        pool = self._allocator.cache_tensor.untyped_storage().data_ptr()
        if not self._reads_in_place:
            k, v = k[0], v[0]
        elif any(x.untyped_storage().data_ptr() != pool for x in (k, v)):
            raise ValueError(
                f"{type(module).__name__} changes K or V between its cache and its attention, so "
                f"trunkline cannot read them in place. {_USE_ANOTHER}"
            )
        shapes = q.shape, k.shape, v.shape
        if shapes not in self._plans:
            self._plans[shapes] = self._plan(q[0], k, v)
        return self._plans[shapes].run(q[0], k, v, **options)[None]

    def _plan(self, q: Tensor, k: Tensor, v: Tensor) -> tl.Plan:
        options: dict[str, Any] = {
            "cu_seqlens_q": self._batch["cu_seq_lens_q"],
            "window": (-1 if self._window is None else self._window - 1, -1),
            "capacity": (len(self._starts) - 1, len(q)),  # since q may be padded
        }
        if not self._reads_in_place:
            return tl.plan(q, k, v, None, None, cu_seqlens_k=self._starts, **options)
        slots = self._reads
        if self._window is not None:
            slots = slots.masked_scatter(slots == self._allocator.sentinel_index, self._writes)
        longest = self._batch["max_length_k"][self._allocator.layer_type]
        firsts = self._starts[:-1, None] + torch.arange(
            0, longest, self._page_size, device=q.device
        )
        # Entries past a request's own pages are never read.
        table = slots[firsts.clamp(max=len(slots) - 1)] // self._page_size
        return tl.plan(q, k, v, table, self._starts.diff(), **options)


class _Step(PagedAttentionCache):
    """The cache as the model sees it for one step. Its type tells the model to make no mask."""

    def __init__(self, batch: dict[str, Any]) -> None:
        self._cache = batch["cache"]
        self._groups = {each: _Group(each, batch) for each in self._cache.cache_allocators.values()}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> Any:
        group = kwargs[_GROUP] = self._groups[self._cache.layer_to_allocator[layer_idx]]
        return group.update(key_states, value_states, layer_idx)


def _around(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a method by `wrapper`, which takes the original before that one's arguments."""
    original = getattr(owner, name)

    @wraps(original)
    def method(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    setattr(owner, name, method)


def _keep_our_attention(switch: Any, manager: Any, model: Any, *rest: Any, **keywords: Any) -> None:
    if model.config._attn_implementation != _NAME:
        switch(manager, model, *rest, **keywords)


def _refuse_graphs(initialize: Any, manager: Any, *arguments: Any, **keywords: Any) -> None:
    """They are off unless asked for. A replay would run the plan of the step that was captured."""
    initialize(manager, *arguments, **keywords)
    is_ours = manager.model.config._attn_implementation == _NAME
    if is_ours and any(manager.continuous_batching_config.cuda_graph_booleans):
        raise ValueError(
            "use_cuda_graph is on, but with trunkline continuous batching plans outside of graphs. "
            "Set use_cuda_graph=False in the ContinuousBatchingConfig."
        )


def _start_step(get_model_kwargs: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
    batch = get_model_kwargs(inputs, *arguments, **keywords)
    is_ours = inputs.config._attn_implementation == _NAME
    return batch | {"cache": _Step(batch)} if is_ours else batch


def register() -> None:
    """Call it once, after our attention function is registered."""
    _around(ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_our_attention)
    _around(ContinuousBatchingManager, "__init__", _refuse_graphs)
    _around(ContinuousBatchingIOs, "get_model_kwargs", _start_step)
    ordinary = ALL_ATTENTION_FUNCTIONS[_NAME]

    @wraps(ordinary)
    def attention(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **arguments: Any
    ) -> Any:
        if "read_index" not in arguments:
            return ordinary(module, query, key, value, *rest, **arguments)
        if _GROUP not in arguments:
            raise ValueError(
                f"{type(module).__name__} attends without updating the cache, so trunkline cannot "
                f"tell which keys it sees. {_USE_ANOTHER}"
            )
        layer, options = token_major(query, key, value), score_options(module, arguments)
        return arguments[_GROUP].attend(module, layer, options), None

    AttentionInterface.register(_NAME, attention)
