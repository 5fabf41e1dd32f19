"""`attn_implementation="trunkline"`: attention over the K and V that the model brings."""

from typing import Any

from torch import Tensor, nn

from trunkline.integrations.transformers._masks import USE_ANOTHER, Mask, Packed, from_tensor
from trunkline.integrations.transformers._patterns import Pattern

_CANNOT_HONOUR = {
    "position_bias": "add a bias to the scores",
    "indices": "attend to selected keys",
    "block_indices": "attend to selected blocks",
    "sinks": "apply this model's sinks",
}


def score_options(module: nn.Module, arguments: dict[str, Any]) -> dict[str, Any]:
    """Translates the keywords of an attention call, and refuses those that would be lost."""
    for name, action in _CANNOT_HONOUR.items():
        if arguments.get(name) is not None:
            raise ValueError(
                f"{type(module).__name__} passes {name}, but trunkline cannot {action}. "
                + USE_ANOTHER
            )
    if arguments.get("output_attentions"):
        raise ValueError(
            "output_attentions=True needs the attention weights, which trunkline never forms. "
            'Load the model with attn_implementation="eager".'
        )
    if dropout := arguments.get("dropout"):
        raise ValueError(
            f"{type(module).__name__} asks for dropout={dropout}, but trunkline has none over a "
            "paged cache. Call model.eval(), or set the attention dropout in its config to 0."
        )
    return {
        "scale": arguments.get("scaling"),
        "softcap": arguments.get("softcap") or 0.0,
        "sink_logits": arguments.get("s_aux"),
    }


def token_major(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Turns [batch, heads, seq, dim] into views of [batch, seq, heads, dim], of one dtype."""
    q, k, v = query, key, value
    if not q.stride(3) == k.stride(3) == v.stride(3) == 1:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    if not q.dtype == k.dtype == v.dtype:  # under autocast, the rotary embedding gives float32
        dtype = min(v.dtype, k.dtype, q.dtype, key=lambda dtype: dtype.itemsize)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Our entry in transformers' `AttentionInterface`."""
    dropout = arguments.pop("dropout", None) or 0.0
    options = score_options(module, arguments) | {"dropout": dropout}
    q, k, v = token_major(query, key, value)
    if attention_mask is None:
        mask = Mask(_implied_pattern(module, arguments))
    elif isinstance(attention_mask, Mask):
        mask = attention_mask
    else:
        mask = from_tensor(attention_mask, q.shape[0], q.shape[1], k.shape[1])
    if (starts := arguments.get("cu_seq_lens_q")) is not None:
        if type(mask) not in (Mask, Packed):
            raise ValueError(
                "cu_seq_lens_q cannot be combined with an attention_mask that hides tokens. "
                "Pack the sequences without padding."
            )
        mask = Packed(mask.pattern, starts, arguments.get("cu_seq_lens_k", starts))
    return mask.attend(q, k, v, options), None


def _implied_pattern(module: nn.Module, arguments: dict[str, Any]) -> Pattern:
    """For a layer that gets no mask, as in a vision encoder."""
    causal = arguments.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    reach = (arguments.get("sliding_window") or 0) - 1
    return Pattern(bool(causal), (reach, reach))
