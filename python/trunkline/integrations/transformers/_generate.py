"""`generate`: transformers' own loops, over our prefill and decode."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationMixin, StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutput

from trunkline.integrations.transformers import _refusals
from trunkline.integrations.transformers._decode import Decoder
from trunkline.integrations.transformers._model import PackedModel
from trunkline.integrations.transformers._pool import PromptCache
from trunkline.integrations.transformers._prefill import prefill

CHUNK_TOKENS = {"cpu": 512, "cuda": 8192}


def generate(model: Any, *inputs: Any, **arguments: Any) -> Any:
    """`model.generate(*inputs, **arguments)`, with each distinct prefix computed and read once.

    The model may have been loaded with any `attn_implementation`, and is left as it was.

    Args:
        cache: A `PromptCache`, to keep the prompts for later calls. It is also the `cache` of a
            returned dictionary.
        prefill_chunk_size: The most tokens in one pass of the prefill, over all prompts.
        disable_compile: True keeps the decode step out of a CUDA graph.

    Raises:
        ValueError, TypeError: For a model or an argument that cannot work. The message names it.
    """
    _refusals.check_arguments(arguments)
    with ExitStack() as cleanup:
        return _Loops(PackedModel(model), cleanup).generate(*inputs, **arguments)


class _Watched(StoppingCriteriaList):
    """Tells us which rows the sampling loop has finished."""

    report: Callable[[Tensor], None]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        is_finished = super().__call__(*arguments, **keywords)
        self.report(is_finished)
        return is_finished


_Mixin: Any = GenerationMixin  # whose methods we replace with narrower ones


class _Loops(_Mixin):  # type: ignore[misc]
    """Stands in for the model in `GenerationMixin.generate`, and takes over its passes."""

    _decoder: Decoder

    def __init__(self, packed: PackedModel, cleanup: ExitStack) -> None:
        self._packed, self._cleanup = packed, cleanup

    def __getattr__(self, name: str) -> Any:
        return getattr(self._packed.model, name)

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        self._packed.model._validate_model_kwargs(model_kwargs)
        _refusals.check_model_inputs(model_kwargs)

    def _validate_generation_mode(self, mode: Any, config: Any, mode_kwargs: Any) -> None:
        _refusals.check_options(config, mode_kwargs)
        self._packed.model._validate_generation_mode(mode, config, mode_kwargs)

    def _get_deprecated_gen_repo(self, mode: Any, *_: object) -> None:
        """The first to learn the mode. The ones that we take need no code from the Hub."""
        _refusals.check_mode(mode)

    def _get_logits_processor(self, **arguments: Any) -> Any:
        """The one for `guidance_scale` calls the model, with a cache of its own."""
        return self._packed.model._get_logits_processor(**arguments)

    def _prepare_cache_for_generation(self, _: Any, model_kwargs: Any, *__: object) -> None:
        model_kwargs.setdefault("cache", None)  # or beam search would not reorder

    def _valid_auto_compile_criteria(self, *_: object) -> bool:
        return False

    def _prefill(self, input_ids: Tensor, config: Any, model_kwargs: Any, **_: object) -> Any:
        model, ids = self._packed, input_ids.cpu().long().numpy()
        mask, positions = model_kwargs.get("attention_mask"), model_kwargs.get("position_ids")
        is_real = np.ones(ids.shape, bool) if mask is None else mask.bool().cpu().numpy()
        _refusals.check_prompts(model, ids, is_real, positions)
        rows = [row[real] for row, real in zip(ids, is_real, strict=True)]
        steps = config.max_length - ids.shape[1] - 1
        _refusals.check_length(model, max(map(len, rows)) + steps)

        pool = self._cleanup.enter_context((model_kwargs["cache"] or PromptCache())._lend(model))
        chunk_tokens = config.prefill_chunk_size or CHUNK_TOKENS[model.device.type]
        seqs, logits = prefill(model, pool, rows, steps, chunk_tokens)
        may_capture = model.is_on_one_device and not config.disable_compile
        self._decoder = Decoder(model, pool, seqs, steps, may_capture)
        return _as_output(logits)

    def prepare_inputs_for_generation(self, input_ids: Tensor, **_: object) -> dict[str, Tensor]:
        return {"tokens": input_ids[:, -1]}

    def __call__(self, tokens: Tensor, return_dict: bool) -> Any:
        return _as_output(self._decoder.logits(tokens))

    def _update_model_kwargs_for_generation(self, _: Any, model_kwargs: Any, **__: object) -> Any:
        return model_kwargs

    def _sample(self, input_ids: Tensor, stopping_criteria: Any, **arguments: Any) -> Any:
        # Without an end token, transformers goes on writing real tokens into a finished row.
        if any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria):
            stopping_criteria = _Watched(stopping_criteria)
            stopping_criteria.report = lambda flags: self._decoder.retire(flags.tolist())
        return super()._sample(input_ids, stopping_criteria=stopping_criteria, **arguments)

    def _reorder_cache(self, cache: Any, sources: Tensor) -> Any:
        self._decoder.reorder(sources.tolist())
        return cache

    def _beam_search_has_unfinished_sequences(
        self, may_improve: Tensor, has_ended: Tensor, has_stopped: Tensor, early_stopping: Any
    ) -> Any:
        """Also retires the beams of each prompt whose result can no longer change."""
        is_settled = ~may_improve | (has_ended.all(1, keepdim=True) & (early_stopping is True))
        self._decoder.retire(is_settled.expand_as(has_ended).flatten().tolist())
        has_work = _Mixin._beam_search_has_unfinished_sequences(
            may_improve, has_ended, has_stopped, early_stopping
        )
        return has_work & ~torch.all(is_settled)


def _as_output(logits: Any) -> CausalLMOutput:
    return CausalLMOutput(logits=logits[:, None])
