"""The arguments with which `generate` would not give what `model.generate` does."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from transformers.generation.configuration_utils import GenerationMode

from trunkline.integrations.transformers._model import PackedModel, refuse
from trunkline.integrations.transformers._pool import PromptCache

_MODES = (
    GenerationMode.GREEDY_SEARCH,
    GenerationMode.SAMPLE,
    GenerationMode.BEAM_SEARCH,
    GenerationMode.BEAM_SAMPLE,
)
_MODEL_INPUTS = {"input_ids", "attention_mask", "position_ids", "cache", "logits_to_keep"}
_EXACT_CACHES = (None, "dynamic", "static")  # ours gives what they give


def check_arguments(arguments: dict[str, Any]) -> None:
    """Those that transformers acts on before it comes to a loop."""
    for name in ("custom_generate", "assistant_model"):
        if arguments.get(name) is not None:
            refuse(name)
    if arguments.get("cache_implementation") == "paged":
        refuse("cache_implementation='paged'", "Leave it out, or use model.generate_batch.")


def check_model_inputs(inputs: dict[str, Any]) -> None:
    for name, value in inputs.items():
        if value is not None and name not in _MODEL_INPUTS:
            refuse(name, "Leave it out, or use model.generate.")
    cache = inputs.get("cache")
    if not isinstance(cache, PromptCache | None):
        refuse(f"a {type(cache).__name__} as cache", "To keep prompts, pass a PromptCache.")


def check_mode(mode: GenerationMode) -> None:
    if mode not in _MODES:
        refuse(mode.value.replace("_", " "))


def check_options(config: Any, mode_arguments: dict[str, Any]) -> None:
    if mode_arguments.get("synced_gpus"):
        refuse("synced_gpus")
    if config.cache_implementation not in _EXACT_CACHES:
        refuse(f"cache_implementation={config.cache_implementation!r}", "Leave it out.")
    if config.token_healing:
        refuse("token_healing")
    if config.prefill_chunk_size is not None and config.prefill_chunk_size < 1:
        raise ValueError(f"prefill_chunk_size is {config.prefill_chunk_size}. Give 1 or more.")


def check_prompts(
    model: PackedModel, ids: NDArray[np.int64], is_real: NDArray[np.bool_], positions: Tensor | None
) -> None:
    if is_real.shape != ids.shape or not ids.size:
        raise ValueError(
            f"input_ids is {list(ids.shape)} and attention_mask is {list(is_real.shape)}. "
            "Give both as [batch, tokens], with at least one token."
        )
    if not is_real[:, -1].all():
        refuse(
            f"right padding, or an empty prompt, as in row {is_real[:, -1].argmin()}",
            'Tokenize with padding_side="left".',
        )
    if model.is_local and (is_real[:, :-1] > is_real[:, 1:]).any():
        refuse(
            "an attention_mask with holes for a model with windows or chunks, which count them",
            "Pad only on the left.",
        )
    if positions is not None and (
        positions.ndim != 2 or (positions.cpu().numpy() != is_real.cumsum(1) - 1)[is_real].any()
    ):
        refuse("position_ids that do not count each prompt's tokens from 0", "Leave them out.")


def check_length(model: PackedModel, longest: int) -> None:
    config = model.model.config.get_text_config(decoder=True)
    # transformers' cache would drop old tokens that the model's masks do not hide.
    if not (model.is_local or getattr(config, "layer_types", None)):
        _limit("a sliding_window without a mask", getattr(config, "sliding_window", None), longest)
    # These frequencies depend on the longest sequence in a pass, and our passes hold others.
    parameters = getattr(config, "rope_parameters", None) or {}
    for each in (parameters, *(part for part in parameters.values() if isinstance(part, dict))):
        kind = each.get("rope_type", "")
        if kind == "longrope":
            _limit(f"rope_type={kind!r}", each["original_max_position_embeddings"], longest)
        elif "dynamic" in kind:
            _limit(f"rope_type={kind!r}", config.max_position_embeddings, longest)


def _limit(what: str, limit: int | None, longest: int) -> None:
    if limit and longest > limit:
        refuse(
            f"{what} beyond {limit} tokens, and this call may reach {longest}",
            "Shorten the prompts, lower max_new_tokens, or use model.generate.",
        )
