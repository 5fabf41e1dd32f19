"""A written array may not overlap another argument, however they are interleaved."""

import numpy as np
import pytest

import trunkline as tl
from batches import assert_near_reference, make_batch
from tensors import to_numpy, to_torch


@pytest.mark.parametrize("trunk", [0, 512])
def test_the_output_may_replace_q(device, trunk):
    batch = make_batch(trunk)
    tensors = to_torch(batch._replace(q=batch.q.copy()), device)
    tl.paged_attention(*tensors, out=tensors.q)
    assert_near_reference(to_numpy(tensors.q), batch)


def test_a_merge_may_replace_one_of_its_parts():
    rng = np.random.default_rng(0)
    outs, lses = rng.random((3, 5, 2, 8), np.float32), rng.random((3, 5, 2), np.float32)
    expected, _ = tl.merge(outs, lses)
    tl.merge(outs, lses, out=outs[1])
    assert np.array_equal(outs[1], expected)
    with pytest.raises(ValueError, match="out overlaps outs"):
        tl.merge(outs, lses, out=outs.reshape(15, 2, 8)[1:6])


def test_an_output_that_is_shifted_against_q_or_inside_a_cache_is_refused():
    batch = make_batch()
    rows = np.concatenate([batch.q, batch.q[:1]])
    with pytest.raises(ValueError, match="out overlaps q"):
        tl.paged_attention(*batch._replace(q=rows[:-1]), out=rows[1:])
    with pytest.raises(ValueError, match="out overlaps v_cache"):
        tl.paged_attention(*batch, out=batch.v_cache.reshape(-1, 8, 64)[:3])


def test_append_does_not_move_tokens_within_a_cache():
    k_cache, v_cache = np.zeros((2, 1, 8, 1, 8), np.float32)
    with pytest.raises(ValueError, match="k_cache overlaps k"):
        tl.append(k_cache[0, :4], v_cache[0, :4].copy(), k_cache, v_cache, [1, 2, 3, 4])


def test_a_cache_that_overlaps_itself_across_three_axes_is_refused():
    cache = np.lib.stride_tricks.as_strided(np.zeros(64, np.float32), (2, 2, 2, 8), (96, 64, 32, 4))
    token = np.ones((1, 2, 8), np.float32)
    with pytest.raises(ValueError, match="its elements overlap"):
        tl.append(token, token, cache, np.zeros(cache.shape, np.float32), [0])


def test_two_views_of_a_pool_are_refused_exactly_when_they_share_memory():
    rng = np.random.default_rng(0)
    pool, token = np.zeros((8, 8, 8, 24), np.float16), np.ones((1, 2, 8), np.float16)

    def view():
        starts, steps = rng.integers(0, 4, 3), rng.integers(1, 4, 3)
        axes = [
            slice(start, start + 2 * step, step) for start, step in zip(starts, steps, strict=True)
        ]
        first = rng.integers(0, 17)
        part = pool[(*axes, slice(first, first + 8))].transpose(*rng.permutation(3), 3)
        return part[:: rng.choice([1, -1])]

    refused = 0
    for _ in range(1000):
        k_cache, v_cache = view(), view()
        if np.shares_memory(k_cache, v_cache):
            refused += 1
            with pytest.raises(ValueError, match="v_cache overlaps k_cache"):
                tl.append(token, token, k_cache, v_cache, [0])
        else:
            tl.append(token, token, k_cache, v_cache, [0])
    assert 50 < refused < 950
