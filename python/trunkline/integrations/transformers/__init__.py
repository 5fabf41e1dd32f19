"""trunkline in Hugging Face transformers.

Importing this registers `attn_implementation="trunkline"`.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from trunkline.integrations.transformers import _continuous
from trunkline.integrations.transformers._forward import attention_forward
from trunkline.integrations.transformers._masks import make_mask

AttentionInterface.register("trunkline", attention_forward)
AttentionMaskInterface.register("trunkline", make_mask)
_continuous.register()
