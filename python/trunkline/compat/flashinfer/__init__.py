"""FlashInfer's paged decode and cascade wrappers and its merges, with their signatures.

Importing this imports PyTorch. As in FlashInfer, and unlike the rest of trunkline, every LSE is in
base 2. A feature that trunkline lacks raises NotImplementedError.
"""

from trunkline.compat.flashinfer._cascade import MultiLevelCascadeAttentionWrapper
from trunkline.compat.flashinfer._decode import (
    BatchDecodeWithPagedKVCacheWrapper,
    CUDAGraphBatchDecodeWithPagedKVCacheWrapper,
)
from trunkline.compat.flashinfer._merge import merge_state, merge_state_in_place, merge_states

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "MultiLevelCascadeAttentionWrapper",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
]
