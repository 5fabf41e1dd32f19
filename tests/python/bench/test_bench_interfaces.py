"""`--through`: the same workloads by way of the other interfaces."""

import pytest

from shapes import FORESTS, PREFILL, SCORING, shape
from trunkline.bench import interfaces, race
from trunkline.compat import flash_attn

LATENT = {"kv_heads": 1, "qk_dim": 576, "v_dim": 512, "latent": True}
DENSE = "one-call flash_attn flash_attn-varlen flash_attn_3 flash_attn_3-varlen transformers"
PAGED = "one-call flash_attn flash_attn-varlen flash_attn_3 flashinfer"
# The forest, the other keys of the workload, and the interfaces that can run it.
CASES = {
    "shared": (FORESTS["tree"], {"head_major": True}, PAGED),
    "queries": (
        FORESTS["unshared"],
        {"queries": 3, "window": 20, "softcap": 2},
        f"{PAGED} transformers",
    ),
    "fp8": (FORESTS["unshared"], {"fp8": True}, "one-call flash_attn_3 flashinfer"),
    "sinks": (FORESTS["unshared"], {"sinks": True}, "one-call flashinfer transformers"),
    "alibi": (FORESTS["tree"], {"alibi": True}, "one-call flash_attn flash_attn-varlen"),
    "latent": (FORESTS["unshared"], LATENT, "one-call flash_attn_3 flash_mla vllm_cpu"),
    "prefill": (PREFILL, {"prefill": True, "causal": False}, DENSE),
    "training": (PREFILL, {"prefill": True, "backward": True}, DENSE),
    "backward": (
        PREFILL,
        {"prefill": True, "backward": True, "forward": False, **SCORING},
        "one-call",
    ),
}


def test_every_name_has_an_interface():
    assert tuple(interfaces.BY_NAME) == race.INTERFACES


@pytest.mark.parametrize("name", CASES)
def test_each_interface_runs_what_it_has_arguments_for(name, bench, device):
    forest, keys, expected = CASES[name]
    options = "--device", device, "--no-peers", "--through"
    status, text, record = bench([shape(name, forest, **keys)], *options)
    assert status == 0
    assert set(record["results"][0]["timings"]) - {
        race.OURS,
        race.UNSHARED,
        race.DETERMINISTIC,
    } == {*expected.split()}
    assert "median added" in text


def test_a_wrong_interface_fails_the_run(bench, monkeypatch):
    monkeypatch.setattr(flash_attn, "flash_attn_func", lambda q, *_, **__: q)
    status, text, _ = bench([shape("a", PREFILL, prefill=True)], "--through", "flash_attn")
    assert status == 1
    assert "a: flash_attn is WRONG" in text
