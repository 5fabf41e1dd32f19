"""PyTorch's `scaled_dot_product_attention` at its best, on head-major sequences."""

from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from trunkline.bench.devices import Device
from trunkline.bench.prefill import Prefill
from trunkline.bench.race import CannotRun, Contestant, fastest
from trunkline.bench.tensors import as_tensor, with_backward
from trunkline.bench.training import Training
from trunkline.bench.values import DTYPES

CPU_TRIAL_TOKENS = 512  # a slow form takes most of a minute for a long sequence
BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def enter_prefill_peer(case: Prefill, device: Device) -> Contestant:
    on_cpu = device.name == "cpu"
    dtypes, backends = ([*reversed(DTYPES)], ["flash"]) if on_cpu else ([case.dtype], BACKENDS)
    repeats = {1, case.heads.q_heads // case.heads.kv_heads}
    tokens = min(case.tokens, CPU_TRIAL_TOKENS) if on_cpu else case.tokens
    forms = product(dtypes, backends, repeats)
    best = fastest([partial(_Form, case, device, tokens, *form) for form in forms])
    whole = _Form(case, device, case.tokens, best.dtype, best.backend, best.repeats)

    def fetch(out: Tensor | tuple[Tensor, ...]) -> object:
        if isinstance(out, tuple):
            return [fetch(gradient) for gradient in out]
        return case.arrays.from_tensor(out.transpose(1, 2))

    kernel = best.backend + (", KV repeated" if best.repeats > 1 else "")
    return Contestant(whole.sweep, fetch, best.dtype, kernel)


class _Form:
    """A call on the first `tokens` of each sequence, with `repeats` copies of each KV head."""

    def __init__(
        self, case: Prefill, device: Device, tokens: int, dtype: str, backend: str, repeats: int
    ) -> None:
        self.dtype, self.backend, self.repeats = dtype, backend, repeats
        q, k, v = (_head_major(as_tensor(array)[:, :tokens], dtype) for array in case.layer)
        options: dict[str, Any] = {"is_causal": case.features.causal}
        if k.shape[1] * repeats < q.shape[1]:
            if torch.__version__ < "2.5":
                raise CannotRun("this PyTorch takes no grouped heads")
            options["enable_gqa"] = True

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            with sdpa_kernel(BACKENDS[backend]):
                return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)

        def repeated(x: Tensor) -> Tensor:
            return x if repeats == 1 else x.repeat_interleave(repeats, 1)

        if isinstance(case, Training):  # which has to sum the gradients of the copies
            inputs = [x.detach().requires_grad_() for x in (q, k, v)]
            d_out = _head_major(as_tensor(case.d_out)[:, :tokens], dtype)

            def forward() -> Tensor:
                return attend(inputs[0], *map(repeated, inputs[1:]))

            self.sweep = device.sweep_long(
                with_backward(forward, inputs, d_out, case.features.forward)
            )
        else:
            self.sweep = device.sweep_long(partial(attend, q, repeated(k), repeated(v)))


def _head_major(array: Tensor, dtype: str) -> Tensor:
    return array.transpose(1, 2).to(getattr(torch, dtype)).contiguous()
