"""Running a model on packed tokens, with its attention handed to a function of ours.

The model keeps no K or V. Each layer computes them for the new tokens alone, and they are stored
as they reach its attention call. So whatever a layer does to a token's K and V after its own
cache, such as expanding a latent, is stored too.
"""

import inspect
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationMixin, PreTrainedConfig, PreTrainedModel

from trunkline.integrations.transformers._forward import score_options, token_major
from trunkline.integrations.transformers._masks import Mask
from trunkline.integrations.transformers._patterns import MaskFunction, Pattern, read_pattern

IMPLEMENTATION = "trunkline_generate"
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}

Attend = Callable[[int, Pattern, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]
"""Takes a layer's number and mask, q, k and v as [tokens, heads, dim], and the score options."""


def refuse(what: str, remedy: str = "Use model.generate.") -> NoReturn:
    raise ValueError(f"trunkline's generate does not support {what}. {remedy}")


class LayerShape(NamedTuple):
    q_heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    dtype: torch.dtype
    device: torch.device


class _Pass(Cache):
    """One forward pass. To the model it is a cache, which stores nothing."""

    def __init__(self, positions: Tensor, attend: Attend) -> None:
        super().__init__(layers=[])
        self.positions, self.attend = positions, attend
        self.updates = self.calls = 0

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        self.updates += 1
        return key_states, value_states

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """A model adds this to `arange(tokens)` to find positions, so it is one for each token."""
        return self.positions - torch.arange(len(self.positions), device=self.positions.device)


_current: ContextVar[_Pass] = ContextVar("trunkline_pass")


def paged_mask(*, mask_function: MaskFunction, **_: object) -> Mask:
    pattern = read_pattern(mask_function)
    if pattern is None or not pattern.causal:
        raise ValueError("its mask is not causal, with or without a window or chunks")
    return Mask(pattern)


def paged_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, Mask):
        raise ValueError(f"{type(module).__name__} makes a mask of its own")
    options = score_options(module, arguments)
    q, k, v = token_major(query, key, value)
    current = _current.get()
    layer, current.calls = current.calls, current.calls + 1
    out = current.attend(layer, attention_mask.pattern, q[0], k[0], v[0], options)
    return out[None], None


@dataclass
class _Known:
    """What outlives a call. It is kept apart from the model, which we leave as it was."""

    lock: Any = field(default_factory=threading.RLock)
    weights: object = None
    layers: list[tuple[LayerShape, Pattern]] = field(default_factory=list)


_known: WeakKeyDictionary[nn.Module, _Known] = WeakKeyDictionary()


def _attributes_of_modules(model: nn.Module) -> list[dict[str, Any]]:
    """`model.modules()` takes a millisecond of each call to build names that nobody reads."""
    found, seen = [vars(model)], {model, None}
    for attributes in found:
        for child in attributes["_modules"].values():
            if child not in seen:
                seen.add(child)
                found.append(vars(child))
    return found


class PackedModel:
    def __init__(self, model: Any) -> None:
        _require_plain_decoder(model)
        self.model = model
        self.device: torch.device = model.get_input_embeddings().weight.device
        if self.device.type == "meta":  # offloaded weights, whose hooks move the inputs
            self.device = torch.device("cpu")
        self._keeps_logits = model._supports_logits_to_keep()
        modules = _attributes_of_modules(model)
        configs = {id(each["config"]): each["config"] for each in modules if "config" in each}
        self._configs = [each for each in configs.values() if isinstance(each, PreTrainedConfig)]
        known = _known.setdefault(model, _Known())
        self._lock = known.lock
        kind = self.device.type
        parameters = [
            each
            for module in modules
            for each in module["_parameters"].values()
            if each is not None
        ]
        formats = [(each.shape, each.dtype, each.device) for each in parameters]
        # An optimizer's step and `load_state_dict` raise these.
        self.write_counts = [0 if each.is_inference() else each._version for each in parameters]
        self.is_on_one_device = all(device == self.device for *_, device in formats)
        weights = formats, torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        if known.weights != weights:
            known.layers, known.weights = self._probe(), weights
        self.shapes = [shape for shape, _ in known.layers]
        self.is_local = any(pattern.is_local for _, pattern in known.layers)

    def logits(
        self, tokens: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None = None
    ) -> Tensor:
        """[tokens, vocabulary], or only for the tokens whose indices are in `keep`."""
        picks = {"logits_to_keep": keep} if keep is not None and self._keeps_logits else {}
        logits = self._run(tokens, _Pass(positions, attend), picks)
        return logits if keep is None or picks else logits[keep.to(logits.device)]

    def _run(self, tokens: Tensor, current: _Pass, picks: dict[str, Tensor]) -> Tensor:
        # The switch lasts for one pass, since a logits processor may call the model too.
        with self._lock:
            before = [config._attn_implementation_internal for config in self._configs]
            token = _current.set(current)
            try:
                for config in self._configs:
                    config._attn_implementation_internal = IMPLEMENTATION
                outputs = self.model(
                    input_ids=tokens[None],
                    position_ids=current.positions[None],
                    # Without one, some models search the tokens for padding, and wait for the GPU.
                    attention_mask=torch.ones_like(tokens, dtype=torch.bool)[None],
                    cache=current,
                    use_cache=True,
                    return_dict=True,
                    **picks,
                )
            finally:
                for config, implementation in zip(self._configs, before, strict=True):
                    config._attn_implementation_internal = implementation
                _current.reset(token)
        logits: Tensor = outputs.logits[0]
        return logits

    def _probe(self) -> list[tuple[LayerShape, Pattern]]:
        """Only a pass tells the shapes for sure: each family of configs has names of its own."""
        layers = []

        def note(_: int, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, __: object) -> Tensor:
            if not len(q) == len(k) == len(v) == 2:
                raise ValueError("its attention does not have one query and key for each token")
            (_, q_heads, qk_dim), (_, kv_heads, v_dim) = q.shape, v.shape
            layers.append(
                (LayerShape(q_heads, kv_heads, qk_dim, v_dim, q.dtype, q.device), pattern)
            )
            return q.new_zeros(2, q_heads, v_dim)

        name, tokens = type(self.model).__name__, torch.arange(2, device=self.device)
        current = _Pass(tokens, note)
        try:
            with torch.no_grad():
                self._run(tokens, current, {})
        except torch.OutOfMemoryError:
            raise
        except (ValueError, TypeError, AttributeError, LookupError, RuntimeError) as error:
            raise ValueError(f"trunkline's generate cannot run {name}: {error}") from error
        if not 0 < current.updates <= current.calls:
            refuse(f"{name}, whose layers keep a state that is not their attention's K and V")
        return layers


def _has_own_generate(model: Any) -> bool:
    """`from_pretrained` binds a repository's own code to the instance, with this keyword."""
    is_from_repository = "model" in getattr(vars(model).get("generate"), "keywords", ())
    return is_from_repository or type(model).generate is not GenerationMixin.generate


def _require_plain_decoder(model: Any) -> None:
    name = type(model).__name__
    if not all(isinstance(model, kind) for kind in (PreTrainedModel, GenerationMixin)):
        raise TypeError(
            f"model is a {name}, not a transformers model that generates. Load it with "
            "AutoModelForCausalLM; of a wrapper, such as PEFT's, pass the model inside."
        )
    if model.config.is_encoder_decoder:
        refuse(f"{name}, which is an encoder-decoder model")
    kinds = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    if others := sorted(set(kinds) - _PLAIN_LAYERS):
        refuse(f"{name}, which has layers of the type {others[0]!r}")
    if not model._supports_default_dynamic_cache():
        refuse(f"{name}, which has a recurrent state")
    if _has_own_generate(model):
        refuse(f"{name}, which has a generate method of its own")
    if not model._can_set_attn_implementation():
        refuse(f"{name}, which does not use transformers' attention interface")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        refuse(f"{name}, which takes no position_ids")
