"""TRUNKLINE under vLLM's own attention layers, against the formula."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import (
    Attention,
    ChunkedLocalAttention,
    CrossAttention,
    EncoderOnlyAttention,
)
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import KVCacheLayout

import trunkline as tl
from checks import (
    check_padded_pass_follows_the_buffers,
    check_profiling_run_reserves_the_workspace,
    run_steps,
)
from formula import assert_near, attend, draw
from rig import (
    DECODE,
    DEVICE,
    PREFILLS,
    PREFIX,
    ROWS,
    Rig,
    building,
    padded,
    requests,
)

SCALE = 0.3


@pytest.fixture
def start(start_rank):
    return lambda **options: start_rank("qwen", attention_backend="TRUNKLINE", **options)


class Layer:
    """One of vLLM's layers, with q, k and v for every row. `formula` is options of `attend`."""

    def __init__(self, config, heads=(4, 2), dim=32, kind=Attention, formula=None, **options):
        self.formula = formula or {}
        index = len(config.compilation_config.static_forward_context)
        with building(config):
            self.module = kind(
                heads[0],
                dim,
                SCALE,
                num_kv_heads=heads[1],
                cache_config=config.cache_config,
                prefix=f"layers.{index}.attn",
                **options,
            )
        dims = dim, dim, options.get("head_size_v", dim)
        self.shapes = list(zip((heads[0], heads[1], heads[1]), dims, strict=True))
        self.widths = [count * dim for count, dim in self.shapes]
        dtype = config.model_config.dtype
        self.qkv = draw(ROWS, sum(self.widths), seed=index, dtype=dtype, device=DEVICE)
        self.q, self.k, self.v = (
            part.unflatten(1, shape)
            for part, shape in zip(self.qkv.split(self.widths, 1), self.shapes, strict=True)
        )

    def __call__(self, rows):
        return self.module(*self.qkv[rows].split(self.widths, 1))

    def expected(self, batch):
        options = {"causal": True, "scale": SCALE} | self.formula
        outs = [
            attend(self.q[r.new_rows()], self.k[r.rows()], self.v[r.rows()], **options)[0]
            for r in batch
        ]
        return torch.cat(outs).flatten(1)


SLOPES = [0.5, 0.1, 0.02, 0.004]
SINKS = torch.tensor([-1.0, 0.0, 3.0, 6.0], device=DEVICE)
LAYERS = {
    # The shards of 32 and 8 heads on 4 and on 16 ranks, and of 12 and 12 on 4.
    "a_quarter_of_the_heads": {"heads": (8, 2)},
    "a_replicated_kv_head": {"heads": (2, 1)},
    "ungrouped": {"heads": (3, 3)},
    "widest_head": {"heads": (2, 1), "dim": 512 if DEVICE.type == "cpu" else 256},
    "narrower_v": {"dim": 48, "head_size_v": 32},
    "window": {"per_layer_sliding_window": 40, "formula": {"window": (39, 0)}},
    "softcap": {"logits_soft_cap": 2.0, "formula": {"softcap": 2.0}},
    "alibi": {"alibi_slopes": SLOPES, "formula": {"alibi_slopes": SLOPES}},
    "sinks": {"sinks": SINKS, "formula": {"sink_logits": SINKS}},
    # vLLM turns each chunk into a request, which makes more of them than it ever schedules.
    "chunks": {
        "kind": ChunkedLocalAttention,
        "attention_chunk_size": 16,
        "formula": {"attention_chunk": 16},
    },
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(start, name):
    config = start()
    layer = Layer(config, **LAYERS[name])
    run_steps(Rig(config), [layer])


@pytest.mark.parametrize("layout", [layout.name for layout in KVCacheLayout])
def test_layout(start, layout):
    config = start(dtype="bfloat16")
    layers = [Layer(config), Layer(config)]
    run_steps(Rig(config, layout), layers, PREFILLS[:2])


@pytest.mark.parametrize("scales", [(0.02, 0.05), ([0.02, 0.3], [0.05, 0.01])], ids=str)
def test_fp8_cache(start, scales):
    config = start(kv_cache_dtype="fp8")
    k_scale, v_scale = (torch.tensor(scale, device=DEVICE) for scale in scales)
    layer = Layer(config, formula={"k_scale": k_scale, "v_scale": v_scale})
    layer.module._k_scale, layer.module._v_scale = k_scale, v_scale
    layer.k, layer.v = (
        (x.float() / scale[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn)
        for x, scale in ((layer.k, k_scale), (layer.v, v_scale))
    )
    run_steps(Rig(config), [layer])


def test_layer_reads_the_cache_of_another(start):
    config = start()
    writer = Layer(config)
    reader = Layer(config, kv_sharing_target_layer_name=writer.module.layer_name)
    reader.k, reader.v = writer.k, writer.v
    run_steps(Rig(config), [writer, reader])


@pytest.mark.parametrize("one_group", [False, True])
def test_one_plan_for_each_mask_is_updated_once_a_step(start, one_group, monkeypatch):
    config = start(disable_hybrid_kv_cache_manager=one_group)
    layers = [Layer(config, **options) for options in 2 * [{}, LAYERS["window"]]]
    rig = Rig(config)
    assert len(rig.groups) == (1 if one_group else 2)
    run_steps(rig, layers, PREFILLS)

    updated, update = [], tl.Plan.update
    monkeypatch.setattr(
        tl.Plan, "update", lambda plan, *a, **k: (updated.append(plan), update(plan, *a, **k))
    )
    plans = rig.plans()
    run_steps(rig, layers, [DECODE])
    assert len(updated) == 2
    assert set(updated) == set(plans)
    token_bytes = 2 * (32 + 32) * 2
    assert max(plan.stats.kv_bytes_saved for plan in plans) == 2 * PREFIX * token_bytes


def test_queries_see_later_tokens_of_their_step(start):
    config = start()
    layers = [
        Layer(config, formula={"causal": False}),
        Layer(config, per_layer_sliding_window=9, formula={"causal": False, "window": (8, 8)}),
    ]
    run_steps(Rig(config), layers, causal=False)


def test_mask_for_each_request_is_refused(start):
    config = start()
    Layer(config)
    with pytest.raises(NotImplementedError, match="causal is a tensor"):
        Rig(config).prepare(DECODE, causal=torch.ones(4, dtype=torch.bool))


def test_q_and_k_have_more_rows_than_the_metadata(start):
    """As in a piecewise graph."""
    config = start()
    layer, rig = Layer(config), Rig(config)
    rows = rig.prepare(PREFILLS[0])
    with rig.forward_pass():
        out = layer(padded(rows, 320))
    assert_near(out[:300], layer.expected(PREFILLS[0]))
    assert not out[300:].any()


def test_padded_pass_follows_the_buffers(start):
    config = start()
    layers = [Layer(config), Layer(config)]
    check_padded_pass_follows_the_buffers(Rig(config), layers)


def test_drafter_steps_within_one_forward_pass(start):
    config = start()
    layer, rig = Layer(config), Rig(config)
    run_steps(rig, [layer], [requests((3, 15, 15))])
    rig.prepare(requests((3, 16, 1)))
    with rig.forward_pass():
        for length in (16, 17, 18):
            batch = requests((3, length, 1))
            rows = rig.load(batch)
            rig.groups[0][0].update_draft_decode_metadata(rig.metadata)
            assert_near(layer(rows), layer.expected(batch))


def test_plan_follows_a_new_cache(start):
    """vLLM warms up on a cache of one size, and serves from one of another."""
    config = start()
    layer, rig = Layer(config), Rig(config)
    run_steps(rig, [layer], PREFILLS[:1])
    cache = layer.module.kv_cache
    layer.module.kv_cache = torch.cat([cache, cache])
    run_steps(rig, [layer], PREFILLS[1:])


def test_profiling_run_reserves_the_workspace(start):
    config = start()
    check_profiling_run_reserves_the_workspace(config, Layer(config))


def test_batch_invariance(start, monkeypatch):
    config = start(dtype="float32" if DEVICE.type == "cpu" else "float16")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layer, rig = Layer(config), Rig(config)
    outs = []
    for batch in (*PREFILLS, DECODE, DECODE[:1], requests((2, 663, 140))):
        rows = rig.prepare(batch)
        with rig.forward_pass():
            outs.append(layer(rows))
    assert torch.equal(outs[-3][0], outs[-2][0])
    assert torch.equal(outs[-3][0], outs[-1][-1])


@pytest.mark.parametrize("window", [None, 9])
def test_encoder(start, window):
    config = start()
    reach = window - 1 if window else -1
    formula = {"causal": False, "window": (reach, reach)}
    layer = Layer(
        config, kind=EncoderOnlyAttention, per_layer_sliding_window=window, formula=formula
    )
    batch = requests((0, 30, 30), (3, 7, 7))
    starts = torch.tensor([0, 30, 37, 0, 0], dtype=torch.int32)  # the runner's whole buffer
    unused = torch.zeros(40, 1, dtype=torch.int32, device=DEVICE)
    step = CommonAttentionMetadata(
        starts.to(DEVICE), starts, starts.diff()[:2].to(DEVICE), 2, 37, 30, 30, unused, unused[:, 0]
    )
    name = layer.module.layer_name
    builder = layer.module.get_attn_backend().get_builder_cls()(None, [name], config, DEVICE)
    with set_forward_context({name: builder.build(0, step)}, config):
        out = layer(padded(torch.cat([request.rows() for request in batch]), 40))
    assert_near(out[:37], layer.expected(batch))
    assert not out[37:].any()


def test_cross_attention(start):
    config = start()
    config.scheduler_config.max_num_encoder_input_tokens = 64
    layer, rig = Layer(config, kind=CrossAttention), Rig(config)
    encoded = requests((0, 50, 50), (3, 3, 3))
    lengths = np.array([50, 3], np.int32)
    extras = {
        "encoder_seq_lens": torch.from_numpy(lengths).to(DEVICE),
        "encoder_seq_lens_cpu": lengths,
    }
    runner = SimpleNamespace(
        get_extra_common_attn_kwargs=lambda *_: dict(extras), get_extra_attn_kwargs=lambda *_: {}
    )
    encoder_rows = rig.load(encoded)
    tables = rig.tables[0].clone()
    k, v = layer.k[encoder_rows], layer.v[encoder_rows]
    for batch in (requests((0, 2, 2), (3, 6, 6)), requests((0, 3, 1), (3, 7, 1))):
        rows = rig.load(batch)
        rig.tables[0].copy_(tables)
        rig.build(2, len(rows), model_specific_attn_metadata=runner)
        with rig.forward_pass():
            out = layer.module(layer.q[rows], k, v)
        k = v = None  # they are in the cache
        expected = [
            attend(layer.q[r.new_rows()], layer.k[e.rows()], layer.v[e.rows()], scale=SCALE)[0]
            for r, e in zip(batch, encoded, strict=True)
        ]
        assert_near(out, torch.cat(expected).flatten(1))
