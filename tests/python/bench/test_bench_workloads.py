"""The packaged workloads, and users' files of them."""

import json

import pytest

from shapes import shape
from trunkline.bench import (
    decode,
    devices,
    workloads,
)


def test_the_library_takes_every_shape_of_the_other_suite():
    others = workloads.select(workloads.load(workloads.PACKAGED), [], ["gpu-other"])
    assert {w.page_tokens for w in others} == {None, 1, 8, 48, 256}
    for workload in others:
        decode.require_supported(workload.heads, "bfloat16", devices.Cpu())


def test_packaged_mla_workloads_are_latent():
    assert all(w.heads.latent == ("mla" in w.name) for w in workloads.load(workloads.PACKAGED))


BAD_SHAPES = {
    '[\n{"name": }]': "line 2, column 10: not valid JSON",
    "{}": "expected a list of workloads",
    "[" * 200_000: "nested too deeply",
    json.dumps([shape("a", [[[1, 8]]], latent="yes")]): '"latent" must be true or false',
    json.dumps([shape("a", [[[1, 8]]], latent=True, v_dim=64)]): '"v_dim" cannot exceed',
    "[3]": "workload 1: expected a JSON object",
    '[{"name": "a"}]': 'workload 1: "q_heads" is missing',
    json.dumps([shape("a", [[[1, 8]]], kv_heads=0)]): '"kv_heads" must be a whole number',
    json.dumps([shape("a", [[[1, 8]]], page_size=0)]): '"page_size" must be a whole number',
    json.dumps([shape("a", [[[2, 8, 9]]], prefill=True)]): "must be [[[sequences, tokens]]]",
    json.dumps([shape("a", [[[1, 8]]], backward=True)]): '"backward" needs "prefill"',
    json.dumps([shape("a", [[[1, 8]]], forward=False)]): "nothing to time",
    json.dumps([shape("a", [[[1, 8]]], window=0)]): '"window" must be a whole number',
    json.dumps([shape("a", [[[1, 8]]], queries=9)]): '"queries" cannot exceed the shortest',
    json.dumps([shape(None, [[[1, 8]]])]): '"name" and "suite" must be text, not null',
    json.dumps([shape("a", [])]): '"forest" must be a list',
    json.dumps([shape("a", [[1, 8]])]): "a level is [branch, tokens]",
    json.dumps([shape("a", [[[1, 8, 4]]])]): "max must be a whole number of 8 or more",
    json.dumps([shape("a", [[[999, 8]] * 4])]): "more than 100,000 requests",
}


@pytest.mark.parametrize("text", BAD_SHAPES, ids=BAD_SHAPES.values())
def test_bad_workloads_file_names_the_cause(text, bench):
    status, message, _ = bench(text)
    assert status == 2
    assert BAD_SHAPES[text] in message
