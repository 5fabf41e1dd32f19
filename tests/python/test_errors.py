"""What only Python can get wrong, and that the library's errors arrive as Python's."""

import numpy as np
import pytest
import torch

import trunkline as tl
from batches import assert_near_reference, make_batch
from tensors import to_torch

BATCH = make_batch()

MISTAKES = {
    "page_out_of_range": (ValueError, "block_table", BATCH.block_table + 1000),
    "length_past_the_table": (ValueError, "seq_lens", BATCH.seq_lens + 1000),
    "falling_offsets": (ValueError, "cu_seqlens_q", np.array([0, 2, 1, 3])),
    "strided_rows": (ValueError, "v_cache", BATCH.v_cache.repeat(2, -1)[..., ::2]),
    "five_dimensions": (ValueError, "k_cache", BATCH.k_cache[None]),
    "too_few_dimensions": (ValueError, "q", BATCH.q[0]),
    "scalar_cache": (ValueError, "v_cache", np.zeros((), np.float16)),
    "window_below_minus_one": (ValueError, "window", (-2, 0)),
    "infinite_scale": (ValueError, "scale", np.inf),
    "float64": (TypeError, "q", BATCH.q.astype(np.float64)),
    "other_byte_order": (TypeError, "q", BATCH.q.astype(BATCH.q.dtype.newbyteorder())),
    "int16_is_not_bf16": (TypeError, "k_cache", BATCH.k_cache.view(np.int16)),
    "floating_table": (TypeError, "block_table", BATCH.block_table.astype(np.float32)),
    "no_array": (TypeError, "k_cache", None),
    "ragged_lists": (ValueError, "block_table", [[0, 1], [0], [0]]),
    "stray_comma": (TypeError, "k_cache", (BATCH.k_cache,)),
    "no_flag": (TypeError, "causal", None),
    "no_invariance_flag": (TypeError, "batch_invariant", None),
    "fraction_of_an_sm": (TypeError, "sm_margin", 0.5),
    "negative_margin": (ValueError, "sm_margin", -1),
    "offsets_for_a_table_of_rows": (ValueError, "page_indptr", [0, 1, 2, 3]),
    "size_for_a_workspace": (TypeError, "workspace", 1 << 20),
    "small_workspace": (ValueError, "workspace", np.zeros(8, np.uint8)),
    "workspace_with_gaps": (ValueError, "workspace", np.zeros(1 << 26, np.uint8)[::2]),
    "read_only_workspace": (ValueError, "workspace", np.frombuffer(bytes(1 << 20))),
    "text": (TypeError, "seq_lens", "513"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_and_nothing_is_written(name):
    error, argument, value = MISTAKES[name]
    arguments = BATCH._asdict() | {argument: value}
    out = np.zeros_like(BATCH.q)
    with pytest.raises(error, match=rf"\b{argument}\b"):
        tl.paged_attention(**arguments, out=out)
    assert not out.any()
    with pytest.raises(error, match=rf"\b{argument}\b"):
        tl.paged_attention(**arguments)


@pytest.mark.parametrize(
    ("error", "capacity"),
    [
        (TypeError, 8),
        (TypeError, (8.5, 8)),
        (TypeError, (8, None)),
        (ValueError, (8,)),
        (ValueError, (8, 8, 64, 1)),
        (ValueError, (-1, 8)),
        (ValueError, (2, 8)),
        (ValueError, (3, 3, 4)),
    ],
)
@pytest.mark.parametrize("function", [tl.plan, tl.workspace_bytes])
def test_a_bad_capacity_is_named(function, error, capacity):
    with pytest.raises(error, match="capacity"):
        function(*BATCH, capacity=capacity)


@pytest.mark.parametrize(("error", "kernel"), [(TypeError, 80), (ValueError, "sm70")])
def test_a_bad_gpu_kernel_is_named(error, kernel):
    with pytest.raises(error, match="kernel"):
        tl.set_gpu_kernel(kernel)


def test_a_stride_that_is_no_whole_number_of_elements_is_refused():
    records = np.zeros((3, 8), [("q", np.float16, 64), ("flag", np.uint8)])
    with pytest.raises((TypeError, ValueError), match=r"\bq\b"):
        tl.paged_attention(*BATCH._replace(q=records["q"]))


def test_a_lazily_negated_tensor_is_refused():
    batch = to_torch(BATCH)
    with pytest.raises(ValueError, match="v_cache"):
        tl.paged_attention(*batch._replace(v_cache=torch._neg_view(batch.v_cache)))


def test_autograd_notices_that_a_saved_tensor_was_overwritten():
    batch = to_torch(BATCH)
    token = batch.k_cache[0, :1].clone()
    out = torch.ones_like(batch.q)
    writes = {
        out: lambda: tl.paged_attention(*batch, out=out),
        batch.v_cache: lambda: tl.append(token, token, batch.k_cache, batch.v_cache, [0]),
    }
    for saved, write in writes.items():
        loss = (torch.ones((), requires_grad=True) * saved).sum()
        write()
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()


def test_options_are_keyword_only():
    with pytest.raises(TypeError, match="positional"):
        tl.paged_attention(*BATCH, None)


@pytest.mark.parametrize("argument", ["q", "k_cache", "v_cache"])
def test_a_gradient_is_never_dropped_in_silence(device, argument):
    batch = to_torch(BATCH, device)
    plan, expected = tl.plan(*batch), tl.paged_attention(*batch)
    getattr(batch, argument).requires_grad_()
    for call in (lambda: tl.paged_attention(*batch), lambda: plan.run(*batch.layer)):
        with pytest.raises((TypeError, ValueError), match=rf"\b{argument}\b.*grad"):
            call()
        with torch.no_grad():
            assert torch.equal(call(), expected)


def test_a_plan_refuses_more_tokens_and_survives_a_bad_update():
    plan = tl.plan(*BATCH)
    with pytest.raises(ValueError, match=r"\bq\b"):
        plan.run(np.concatenate([BATCH.q, BATCH.q]), BATCH.k_cache, BATCH.v_cache)
    with pytest.raises(ValueError, match="seq_lens"):
        plan.update(BATCH.block_table, -BATCH.seq_lens)
    assert_near_reference(plan.run(*BATCH.layer), BATCH)


def test_a_tensor_without_memory_is_refused():
    with pytest.raises((TypeError, ValueError), match=r"\bq\b"):
        tl.paged_attention(*to_torch(BATCH)._replace(q=to_torch(BATCH.q, "meta")))


def test_a_fake_tensor_is_refused_and_a_parameter_is_not():
    batch = to_torch(BATCH)
    fake = torch._subclasses.FakeTensorMode().from_tensor(batch.q.repeat(2, 1, 1)[3:])
    with pytest.raises(TypeError, match="q is a FakeTensor"):
        tl.paged_attention(*batch._replace(q=fake))
    parameter = torch.nn.Parameter(batch.q, requires_grad=False)
    assert torch.equal(tl.paged_attention(*batch._replace(q=parameter)), tl.paged_attention(*batch))
