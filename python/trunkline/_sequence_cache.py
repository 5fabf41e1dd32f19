"""One sequence's K and V for one layer, in memory that grows."""

from collections.abc import Callable

import numpy as np

from trunkline import _arguments, _core, _eager
from trunkline._arguments import Group, Scale, gather_new
from trunkline._arrays import KINDS, Array, export
from trunkline._cache_format import device_name, names_torch, read_dtype, read_gpu, view_bits
from trunkline._routing import is_tensor, untraced
from trunkline._wording import SEQUENCE_NAMES


class SequenceCache:
    """A growable cache for one sequence and one layer, which attention reads in place.

    Its memory is [kv_heads, capacity, 2, head_dim]: head-major, with each token's K followed by
    its V. A call that raises leaves it as it was. Calls from several threads take turns.

    Args:
        dtype: float16, bfloat16, float8_e4m3fn or, on the CPU, float32: by name, or as NumPy's or
            PyTorch's dtype. New tokens are converted to it.
        device: "cpu", "cuda", "cuda:1" or a torch.device.
        capacity: Tokens to make room for at once.
    """

    def __init__(
        self,
        kv_heads: int,
        head_dim: int,
        *,
        dtype: object = "float16",
        device: object = "cpu",
        capacity: int = 0,
    ) -> None:
        self._dtype, self._gpu = read_dtype(dtype), read_gpu(device)
        self._cache = _core.SequenceCache(kv_heads, head_dim, self._dtype, self._gpu, capacity)
        self._shape = kv_heads, head_dim
        # Takes the caches' place in a layer, where it gives the width of the output.
        self._stand_in = np.empty((0, head_dim), np.float32)
        self._gives_tensors = names_torch(dtype, device)
        self._current_stream: Callable[[], int] = lambda: 0

    @property
    def length(self) -> int:
        """The tokens that it holds."""
        return untraced(self._cache.length)

    @property
    def capacity(self) -> int:
        """The tokens that it can hold before it has to grow."""
        return untraced(self._cache.capacity)

    @property
    def keys(self) -> Array:
        """K as [length, kv_heads, head_dim], a writable view.

        It is a tensor on a GPU, or if the last k was one, and otherwise a NumPy array. Once the
        cache has grown, the view keeps the old memory alive and no longer follows the cache.
        """
        return untraced(self._view, False)

    @property
    def values(self) -> Array:
        """V, as `keys` gives K."""
        return untraced(self._view, True)

    def append(
        self,
        k: Array,
        v: Array,
        *,
        k_scale: Scale = None,
        v_scale: Scale = None,
        rotary_cos: Array | None = None,
        rotary_sin: Array | None = None,
        rotary_interleaved: bool = False,
        positions: Array | None = None,
    ) -> None:
        """Adds k and v, [tokens, kv_heads, head_dim]. The options are those of `trunkline.append`.

        Without `positions`, rotary tables turn each token by its place in the sequence.
        """
        rotary = rotary_cos, rotary_sin, rotary_interleaved, positions
        untraced(self._append, k, v, k_scale, v_scale, rotary)

    def attend(
        self,
        q: Array,
        k: Array | None = None,
        v: Array | None = None,
        *,
        causal: bool = True,
        window: tuple[int, int] = (-1, -1),
        sink_tokens: int = 0,
        attention_chunk: int = 0,
        num_splits: int = 0,
        pack_gqa: bool | None = None,
        batch_invariant: bool = False,
        sm_margin: int = 0,
        scale: float | None = None,
        softcap: float = 0.0,
        alibi_slopes: Array | None = None,
        sink_logits: Array | None = None,
        tree_mask: Array | None = None,
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        rotary_cos: Array | None = None,
        rotary_sin: Array | None = None,
        rotary_interleaved: bool = False,
        positions: Array | None = None,
        out: Array | None = None,
        lse: Array | None = None,
        return_lse: bool = False,
    ) -> Array:
        """Adds k and v, if given, and attends to the whole sequence, which ends with the queries.

        The options and the result are those of `paged_attention`. The cache keeps no scales: give
        every call the same `k_scale` and `v_scale`.

        Args:
            q: [tokens, q_heads, head_dim]. One token is a decode step, and more are a prefill.
            k, v: [tokens, kv_heads, head_dim], the query tokens' own K and V.
        """
        new = gather_new(k, v, None, (rotary_cos, rotary_sin, rotary_interleaved, positions))
        mask = causal, window, sink_tokens, attention_chunk
        choices = *mask, False, num_splits, pack_gqa, batch_invariant, sm_margin
        scoring = scale, softcap, alibi_slopes, sink_logits, tree_mask, q_scale, k_scale, v_scale
        return untraced(self._attend, q, new, choices, scoring, (out, lse, return_lse))

    def reserve(self, capacity: int) -> None:
        """Makes room for at least this many tokens in all. Growth is always by half or more."""
        untraced(lambda: self._cache.reserve(capacity, self._current_stream()))

    def truncate(self, length: int) -> None:
        """Keeps the first `length` tokens, and all the memory."""
        untraced(self._cache.truncate, length)

    def clear(self) -> None:
        """Drops every token, and keeps the memory."""
        self.truncate(0)

    def __deepcopy__(self, memo: object) -> "SequenceCache":
        """A cache with the same tokens in memory of its own, as for several answers to a prompt."""
        keys, values = self.keys, self.values
        twin = SequenceCache(
            *self._shape, dtype=self._dtype, device=device_name(self._gpu), capacity=self.capacity
        )
        twin.append(keys, values)
        return twin

    def __repr__(self) -> str:
        return (
            f"<SequenceCache of {self.length} tokens (room for {self.capacity}), "
            f"{self._shape[0]} heads of {self._shape[1]}, "
            f"{self._dtype} on {device_name(self._gpu)}>"
        )

    def _append(self, k: Array, v: Array, k_scale: Scale, v_scale: Scale, rotary: Group) -> None:
        arrays = export("k", k), export("v", v)
        scales, rotary = _arguments.append_options((k_scale, v_scale), rotary)
        with SEQUENCE_NAMES:
            self._cache.append(arrays, scales, rotary, _arguments.stream(k))
        self._follow(k)

    def _attend(
        self, q: Array, new: Group | None, choices: Group, scoring: Group, results: Group
    ) -> Array:
        def call(inputs: Group, outputs: Group, run_options: Group, stream: int) -> None:
            plan_options = _arguments.plan_options(choices, None, None)
            self._cache.attend(inputs, outputs, plan_options, run_options, stream)

        layer = q, self._stand_in, self._stand_in, None, None
        with SEQUENCE_NAMES:
            result = _eager.attend(call, _arguments.stream(q), layer, new, scoring, results)
        if new is not None:
            self._follow(new[0])
        return result

    def _follow(self, k: Array) -> None:
        """Calls without an array use the library that last wrote to the cache, and its stream."""
        self._gives_tensors = is_tensor(k)
        self._current_stream = KINDS[type(k)].stream_getter(k)

    def _view(self, of_values: bool) -> Array:
        bits = self._cache.export_bits(of_values)
        return view_bits(bits, self._dtype, self._gpu is not None or self._gives_tensors)
