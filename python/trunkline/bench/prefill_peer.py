"""PyTorch's `scaled_dot_product_attention` at its best, on head-major sequences."""

from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from trunkline.bench.case import DTYPES
from trunkline.bench.devices import Device
from trunkline.bench.peers import fastest
from trunkline.bench.prefill import Prefill
from trunkline.bench.race import CannotRun, Contestant
from trunkline.bench.torch_gpu import as_tensor

CPU_TRIAL_TOKENS = 512  # a slow form takes most of a minute for a long sequence
BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def enter_prefill_peer(case: Prefill, device: Device) -> Contestant:
    if case.features.fp8 or case.features.window:
        raise CannotRun("its fused kernels take neither FP8 nor a window")
    on_cpu = device.name == "cpu"
    dtypes, backends = (DTYPES, ["flash"]) if on_cpu else ([case.dtype], BACKENDS)
    repeats = {1, case.heads.q_heads // case.heads.kv_heads}
    tokens = min(case.tokens, CPU_TRIAL_TOKENS) if on_cpu else case.tokens
    forms = product(dtypes, backends, repeats)
    best = fastest([partial(_Form, case, device, tokens, *form) for form in forms])
    whole = _Form(case, device, case.tokens, best.dtype, best.backend, best.repeats)

    def fetch(out: Tensor) -> object:
        return out.transpose(1, 2).float().numpy() if on_cpu else out.transpose(1, 2)

    kernel = best.backend + (", KV repeated" if best.repeats > 1 else "")
    return Contestant(whole.sweep, fetch, best.dtype, kernel)


class _Form:
    """A call on the first `tokens` of each sequence, with `repeats` copies of each KV head."""

    def __init__(
        self, case: Prefill, device: Device, tokens: int, dtype: str, backend: str, repeats: int
    ) -> None:
        self.dtype, self.backend, self.repeats = dtype, backend, repeats
        q, k, v = (_head_major(as_tensor(array)[:, :tokens], dtype) for array in case.layer)
        k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
        options: dict[str, Any] = {"is_causal": case.features.causal}
        if k.shape[1] < q.shape[1]:
            if torch.__version__ < "2.5":
                raise CannotRun("this PyTorch takes no grouped heads")
            options["enable_gqa"] = True

        def attend() -> Tensor:
            with sdpa_kernel(BACKENDS[backend]):
                return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)

        self.sweep = device.sweep_long(attend)


def _head_major(array: Tensor, dtype: str) -> Tensor:
    return array.transpose(1, 2).to(getattr(torch, dtype)).contiguous()
