"""K and V of many sequences and all layers, in pages that the sequences share."""

import operator
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from trunkline import _arguments, _core
from trunkline._arguments import Group, Scale
from trunkline._arrays import Array, export
from trunkline._cache_format import device_name, names_torch, read_dtype, read_gpu, view_bits
from trunkline._routing import is_tensor, untraced

Integers: TypeAlias = "Sequence[int] | Array"


class Step(NamedTuple):
    """What attention needs to know of some sequences and their new tokens, on the host."""

    block_table: NDArray[np.int32]
    """[sequences, max_pages], padded with -1."""
    seq_lens: NDArray[np.int32]
    """The new tokens included."""
    cu_seqlens_q: NDArray[np.int32]
    slots: NDArray[np.int64]
    """Of each new token, as `trunkline.append` takes them."""
    positions: NDArray[np.int64]
    """Of each new token in its sequence."""


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}. Give an integer.")
    number = operator.index(value)
    if abs(number) >= 2**63:
        raise ValueError(f"{name} is {number}. Give one that fits 64 bits.")
    return number


def _integers(name: str, values: Any) -> NDArray[np.int64]:
    array = np.asarray(values.cpu() if is_tensor(values) else values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(
            f"{name} is {array.dtype} of shape {list(array.shape)}. Give a flat list of integers."
        )
    return np.ascontiguousarray(array, np.int64)


class PagedCache:
    """A pool of reference-counted pages, and a table of them for each sequence.

    Sequences are named by integers, which are never reused. A page that several of them hold is
    copied when one goes on writing into it. A call that raises leaves the cache as it was. Calls
    from several threads take turns.

    Args:
        pages: The size of the pool. On the CPU, pages that were never needed cost no memory.
        v_dim: None is `head_dim`.
        latent: V is the first `v_dim` columns of K, as in MLA, and is stored once.
        dtype: float16, bfloat16, float8_e4m3fn or, on the CPU, float32: by name, or as NumPy's or
            PyTorch's dtype.
        device: "cpu", "cuda", "cuda:1" or a torch.device. Views of the cache are tensors on a GPU,
            or if this or `dtype` is PyTorch's, and otherwise NumPy arrays.
    """

    def __init__(
        self,
        pages: int,
        kv_heads: int,
        head_dim: int,
        *,
        layers: int = 1,
        page_size: int = 16,
        v_dim: int | None = None,
        latent: bool = False,
        dtype: object = "float16",
        device: object = "cpu",
    ) -> None:
        self._dtype, self._gpu = read_dtype(dtype), read_gpu(device)
        sizes = pages, layers, kv_heads, head_dim, v_dim, latent, page_size
        self._cache = _core.PagedCache(sizes, self._dtype, self._gpu)
        self._gives_tensors = self._gpu is not None or names_torch(dtype, device)
        self._latent_v_dim = v_dim if latent else None
        self._layers, self._page_size = int(layers), int(page_size)

    @property
    def layers(self) -> int:
        return self._layers

    @property
    def page_size(self) -> int:
        return self._page_size

    @property
    def pages(self) -> int:
        return untraced(self._cache.pages)

    @property
    def used_pages(self) -> int:
        """The pages that some sequence holds."""
        return untraced(self._cache.used_pages)

    @property
    def free_pages(self) -> int:
        """All the others, including those that are only remembered."""
        return self.pages - self.used_pages

    @property
    def page_bytes(self) -> int:
        """Of one page, over all layers."""
        return untraced(self._cache.page_bytes)

    def k_cache(self, layer: int = 0) -> Array:
        """[pages, page_size, kv_heads, head_dim], a writable view.

        Once `reserve` has grown the cache, it keeps the old memory alive and no longer follows.
        """
        return untraced(self._view, layer, False)

    def v_cache(self, layer: int = 0) -> Array:
        """V, as `k_cache` gives K."""
        return untraced(self._view, layer, True)

    def add(self, tokens: Integers = ()) -> int:
        """A new sequence, which holds the longest remembered prefix of `tokens`, in whole pages.

        `length` tells how long that is. Leave out a prompt's last token, if you need its logits.
        """
        return untraced(lambda: self._cache.add(_integers("tokens", tokens)))

    def fork(self, sequence: int, length: int | None = None) -> int:
        """A new sequence with the first `length` tokens of another, or all. It takes no page."""
        kept = None if length is None else _integer("length", length)
        return untraced(self._cache.fork, _integer("sequence", sequence), kept)

    def extend(self, sequences: Integers, counts: "int | Integers" = 1) -> Step:
        """Lengthens the sequences by `counts` tokens: one number for all, or one for each.

        The caller then writes those tokens in every layer: with the `k` and `v` of attention, or
        with `trunkline.append`. Counts of 0 change nothing, and so just give the tables.

        Raises:
            CacheFullError: If there are too few pages for all of them.
        """
        return untraced(self._extend, sequences, counts)

    def append(
        self,
        sequence: int,
        k: Array,
        v: Array | None = None,
        *,
        k_scale: Scale = None,
        v_scale: Scale = None,
        rotary_cos: Array | None = None,
        rotary_sin: Array | None = None,
        rotary_interleaved: bool = False,
        positions: Array | None = None,
    ) -> None:
        """Extends one sequence and writes its new tokens, with the options of `trunkline.append`.

        Args:
            k, v: [layers, tokens, kv_heads, dim]. For one layer, the first axis may be left out.
                A latent needs no v.
            positions: None turns each token by its place in the sequence.
        """
        rotary = rotary_cos, rotary_sin, rotary_interleaved, positions
        untraced(self._append, _integer("sequence", sequence), k, v, (k_scale, v_scale), rotary)

    def remember(self, sequence: int, tokens: Integers) -> None:
        """Declares that the sequence begins with `tokens`, and that they are written.

        `add` then finds their full pages, even after `free`, until the room is needed. The tokens
        must determine K and V: for one of several adapters, change the first token's number.
        """
        number = _integer("sequence", sequence)
        untraced(lambda: self._cache.remember(number, _integers("tokens", tokens)))

    def forget(self) -> None:
        """Forgets all that is remembered, as a change of the model's weights calls for."""
        untraced(self._cache.forget)

    def reorder(self, sequences: Integers, sources: Integers) -> None:
        """`sequences[i]` becomes what `sequences[sources[i]]` was, as in a beam search."""
        lists = ("sequences", sequences), ("sources", sources)
        untraced(lambda: self._cache.reorder(*(_integers(*each) for each in lists)))

    def truncate(self, sequence: int, length: int) -> None:
        """Keeps the first `length` tokens."""
        untraced(self._cache.truncate, _integer("sequence", sequence), _integer("length", length))

    def free(self, sequence: int) -> None:
        """Ends a sequence. Its pages return to the pool once no other holds them."""
        untraced(self._cache.free, _integer("sequence", sequence))

    def length(self, sequence: int) -> int:
        """The tokens that a sequence holds."""
        return untraced(self._cache.length, _integer("sequence", sequence))

    def gather(self, sequence: int, layer: int = 0) -> tuple[Array, Array]:
        """A copy of a sequence's K and V, each [length, kv_heads, dim]."""
        step = self.extend([_integer("sequence", sequence)], 0)
        places = np.arange(step.seq_lens[0])
        pages = step.block_table[0].astype(np.int64)[places // self._page_size]
        offsets = places % self._page_size
        return self.k_cache(layer)[pages, offsets], self.v_cache(layer)[pages, offsets]

    def reserve(self, pages: int) -> None:
        """Grows the pool to at least this size. Take new views afterwards."""
        untraced(lambda: self._cache.reserve(_integer("pages", pages), self._stream()))

    def __repr__(self) -> str:
        return (
            f"<PagedCache with {self.used_pages} of {self.pages} pages of {self._page_size} tokens "
            f"in use, {self._layers} layers, {self._dtype} on {device_name(self._gpu)}>"
        )

    def _stream(self) -> int:
        torch = sys.modules.get("torch")
        if self._gpu is None or torch is None or not torch.cuda.is_initialized():
            return 0
        return int(torch.cuda.current_stream(self._gpu).cuda_stream)

    def _view(self, layer: int, of_values: bool) -> Array:
        bits = self._cache.export_bits(_integer("layer", layer), of_values)
        return view_bits(bits, self._dtype, self._gives_tensors)

    def _extend(self, sequences: Integers, counts: "int | Integers") -> Step:
        ids = _integers("sequences", sequences)
        if np.ndim(counts) == 0:
            counts = np.full(len(ids), _integer("counts", counts))
        return Step(*self._cache.extend(ids, _integers("counts", counts), self._stream()))

    def _append(self, sequence: int, k: Array, v: Array, scales: Group, rotary: Group) -> None:
        if v is None:
            if self._latent_v_dim is None:
                raise TypeError("v is None, but the cache is not latent. Pass both k and v.")
            v = k[..., : self._latent_v_dim]
        arrays = export("k", k), export("v", v)
        scales, rotary = _arguments.append_options(scales, rotary)
        self._cache.append(sequence, arrays, scales, rotary, _arguments.stream(k))
