"""trunkline in Hugging Face transformers.

Importing this registers `attn_implementation="trunkline"`.
"""

from trunkline.integrations._versions import transformers_problem

if _problem := transformers_problem():
    raise ImportError(_problem)

from transformers import AttentionInterface, AttentionMaskInterface

from trunkline.integrations.transformers import _continuous, _model
from trunkline.integrations.transformers._forward import attention_forward
from trunkline.integrations.transformers._generate import generate
from trunkline.integrations.transformers._masks import make_mask
from trunkline.integrations.transformers._pool import PromptCache

__all__ = ["PromptCache", "generate"]

AttentionInterface.register("trunkline", attention_forward)
AttentionMaskInterface.register("trunkline", make_mask)
AttentionInterface.register(_model.IMPLEMENTATION, _model.paged_forward)
AttentionMaskInterface.register(_model.IMPLEMENTATION, _model.paged_mask)
_continuous.register()
