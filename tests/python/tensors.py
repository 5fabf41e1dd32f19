"""Between NumPy and PyTorch, which do not exchange bfloat16 themselves."""

import ml_dtypes
import numpy as np
import torch

from batches import Batch


def to_torch(array, device="cpu"):
    if isinstance(array, Batch):
        batch = Batch(*(to_torch(each, device) for each in array))
        is_latent = array.v_cache.ctypes.data == array.k_cache.ctypes.data
        return batch.with_latent(array.v_cache.shape[-1]) if is_latent else batch
    if array.dtype == ml_dtypes.bfloat16:
        return torch.tensor(array.astype(np.float32), dtype=torch.bfloat16, device=device)
    return torch.tensor(array, device=device)


def to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.float().cpu().numpy().astype(ml_dtypes.bfloat16)
    return tensor.cpu().numpy()
