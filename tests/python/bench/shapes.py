"""Small workloads, and the checks of them that the CPU and the GPU share."""

from trunkline.bench.workloads import Heads

HEADS = Heads(q_heads=6, kv_heads=2, qk_dim=32, v_dim=32)
FORESTS = {
    "unshared": [[[3, 5, 70]]],
    "tree": [[[1, 512], [2, 256], [4, 16]]],
    "forks_inside_pages": [[[2, 7], [2, 30, 45], [3, 1, 20]]],
    "gaps_in_levels": [[[1, 64], [2, 32], [2, 9]], [[2, 50]], [[1, 48], [3, 1, 40]]],
}


def shape(name, forest, **changes):
    return {"name": name, **vars(HEADS), "forest": forest, **changes}


PREFILL = [[[2, 70]]]
SCORING = {"softcap": 2, "alibi": True, "sinks": True}
# The shapes, and for each the keys that its queries see, its KV bytes, and whether it has a peer.
FEATURES = {
    "decode_window": (FORESTS["tree"], {"window": 300}, 8 * 300, 668 * 256, False),
    "decode_fp8": (FORESTS["tree"], {"fp8": True}, 8 * 784, 1152 * 128, True),
    "queries": (FORESTS["tree"], {"queries": 3}, 8 * 3 * 783, 1152 * 256, False),
    "queries_window": (FORESTS["tree"], {"queries": 20, "window": 300}, 48_000, 687 * 256, False),
    "decode_scoring": (FORESTS["tree"], SCORING, 8 * 784, 1152 * 256, False),
    "scoring": (PREFILL, {"prefill": True, **SCORING}, 70 * 71, 140 * 256, False),
    "causal": (PREFILL, {"prefill": True}, 70 * 71, 140 * 256, True),
    "full": (PREFILL, {"prefill": True, "causal": False}, 140 * 70, 140 * 256, True),
    "window": (PREFILL, {"prefill": True, "window": 9}, 2 * (45 + 61 * 9), 140 * 256, False),
    "fp8": (PREFILL, {"prefill": True, "fp8": True}, 70 * 71, 140 * 128, False),
}


def assert_features_run(bench, *options):
    shapes = [shape(name, forest, **keys) for name, (forest, keys, *_) in FEATURES.items()]
    status, text, record = bench(shapes, *options)
    assert status == 0
    assert "Every timed output matches" in text
    for result, (*_, keys, size, has_peer) in zip(
        record["results"], FEATURES.values(), strict=True
    ):
        assert (result["flops"], result["distinct_kv_bytes"]) == (2 * 6 * 64 * keys, size)
        assert ("over_best_peer" in result["ratios"]) == has_peer
    return record["results"]


def time_training(bench, *options):
    """Returns the contestants of the shapes that have a peer."""
    common = {"prefill": True, "backward": True}
    shapes = [
        shape("both", PREFILL, **common),
        shape("backward", PREFILL, **common, forward=False, causal=False),
        shape("window", [[[1, 300]]], **common, **SCORING, window=9),
    ]
    status, text, record = bench(shapes, *options)
    assert status == 0
    assert "Every timed output matches" in text
    both, backward, _ = record["results"]
    assert (both["flops"], backward["flops"]) == (7 * 384 * 70 * 71, 5 * 384 * 140 * 70)
    assert set(both["timings"]) == set(backward["timings"])
    return set(both["timings"])
