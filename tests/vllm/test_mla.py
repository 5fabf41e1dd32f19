"""TRUNKLINE_MLA under vLLM's own MLA layer, against attention over the expanded K and V."""

import pytest
import torch
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.v1.kv_cache_interface import KVCacheLayout

from checks import (
    check_padded_pass_follows_the_buffers,
    check_profiling_run_reserves_the_workspace,
    run_steps,
)
from formula import attend, draw, fp64
from rig import (
    DECODE,
    DEVICE,
    PREFILLS,
    PREFIX,
    ROWS,
    Rig,
    building,
)

SCALE, NOPE, V_DIM = 0.1, 32, 48


@pytest.fixture
def start(start_rank):
    return lambda **options: start_rank("deepseek", attention_backend="TRUNKLINE_MLA", **options)


class Layer:
    def __init__(self, config, heads=4, latent=512, rope=64):
        index = len(config.compilation_config.static_forward_context)
        like = {"dtype": config.model_config.dtype, "device": DEVICE}
        width = heads * (NOPE + V_DIM)
        with building(config):
            up = ColumnParallelLinear(latent, width, bias=False, prefix=f"layers.{index}.up")
            self.module = MLAAttention(
                *(heads, SCALE, NOPE, rope, V_DIM, None, latent, up),
                cache_config=config.cache_config,
                prefix=f"layers.{index}.attn",
            )
        self.up = draw(width, latent, seed=index, **like) * latent**-0.5
        up.weight.copy_(self.up)
        up.quant_method.process_weights_after_loading(up)
        self.module.process_weights_after_loading()
        self.q = draw(ROWS, heads, NOPE + rope, seed=index + 10, **like)
        self.latent = draw(ROWS, latent, seed=index + 20, **like)
        self.rope = draw(ROWS, 1, rope, seed=index + 30, **like)

    def __call__(self, rows):
        shape = len(rows), self.q.shape[1] * V_DIM
        return self.module(self.q[rows], self.latent[rows], self.rope[rows], output_shape=shape)

    def expected(self, batch):
        return torch.cat([self.attend(request) for request in batch]).flatten(1)

    def attend(self, request):
        rows, heads = request.rows(), self.q.shape[1]
        expanded = fp64(self.latent[rows]) @ fp64(self.up).T
        k, v = expanded.unflatten(1, (heads, -1)).split([NOPE, V_DIM], 2)
        k = torch.cat([k, fp64(self.rope[rows]).expand(-1, heads, -1)], 2)
        return attend(self.q[request.new_rows()], k, v, causal=True, scale=SCALE)[0]


SHAPES = {
    "deepseek_on_32_ranks": {},
    "one_head": {"heads": 1},
    "narrow_latent": {"latent": 256},
    "no_rotary_part": {"rope": 0},
}


@pytest.mark.parametrize("name", SHAPES)
def test_layer(start, name):
    config = start()
    layer = Layer(config, **SHAPES[name])
    run_steps(Rig(config), [layer])


def test_short_queries_share_the_prefix_and_long_ones_are_expanded(start):
    config = start()
    layer, rig = Layer(config), Rig(config)
    run_steps(rig, [layer], PREFILLS)
    (metadata,) = rig.metadata.values()
    assert (metadata.num_decodes, metadata.num_prefills) == (3, 1)
    assert metadata.prefill.prefill_backend.get_name() == "TRUNKLINE"
    run_steps(rig, [layer], [DECODE])
    (plan,) = rig.plans()
    assert plan.stats.kv_bytes_saved == 2 * PREFIX * 576 * 2


def test_context_in_several_chunks(start, monkeypatch):
    monkeypatch.setattr(
        MLACommonMetadataBuilder, "determine_chunked_prefill_workspace_size", lambda *_: 192
    )
    config = start()
    layer, rig = Layer(config), Rig(config)
    run_steps(rig, [layer], PREFILLS)
    (metadata,) = rig.metadata.values()
    assert len(metadata.prefill.chunked_context.chunks) == 3


@pytest.mark.parametrize("layout", [layout.name for layout in KVCacheLayout])
def test_layout(start, layout):
    config = start(dtype="bfloat16")
    layers = [Layer(config, heads=2), Layer(config, heads=2)]
    run_steps(Rig(config, layout), layers, PREFILLS[:2])


@pytest.mark.parametrize("rope", [64, 0])
def test_fp8_cache(start, rope):
    config = start(kv_cache_dtype="fp8")
    layer = Layer(config, rope=rope)
    scale = 2**-5
    layer.module._k_scale.fill_(scale)
    for x in (layer.latent, layer.rope):  # to values that the cache holds exactly
        x.copy_((x / scale).to(torch.float8_e4m3fn).float() * scale)
    run_steps(Rig(config), [layer])


def test_padded_pass_follows_the_buffers(start):
    config = start()
    layers = [Layer(config), Layer(config)]
    check_padded_pass_follows_the_buffers(Rig(config), layers)


def test_profiling_run_reserves_the_workspace(start):
    config = start()
    check_profiling_run_reserves_the_workspace(config, Layer(config))
