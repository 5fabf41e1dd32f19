"""What both back ends must do. A layer is called with rows, and has `q` and `expected(batch)`."""

from unittest import mock

import torch
from vllm.forward_context import set_forward_context

from formula import assert_near
from gpu import capture, without_waiting
from rig import DECODE, DEVICE, MAX_REQUESTS, PREFILLS, SPECULATION, STEPS, Rig, padded, requests
from trunkline.integrations.vllm import _planner


def run_steps(rig, layers, steps=STEPS, **options):
    for batch in steps:
        rows = rig.prepare(batch, **options)
        with rig.forward_pass():
            for layer in layers:
                assert_near(layer(rows), layer.expected(batch), layer.q.dtype)


def check_padded_pass_follows_the_buffers(rig, layers):
    """A full graph, whose metadata is built once. On the CPU, the pass is run again."""
    run_steps(rig, layers, PREFILLS)
    tokens = 16
    rows = padded(rig.load(DECODE), tokens).to(DEVICE)
    rig.build(MAX_REQUESTS, tokens, for_cudagraph_capture=True)

    def forward():
        with rig.forward_pass():
            return [layer(rows) for layer in layers]

    replay = forward
    if DEVICE.type == "cuda":
        without_waiting(forward)
        replay = capture(forward)
    for batch in (DECODE, SPECULATION, requests((3, 19, 12))):
        new_rows = rig.load(batch)
        rows.copy_(padded(new_rows, tokens))
        for layer, out in zip(layers, replay(), strict=True):
            assert_near(out[: len(new_rows)], layer.expected(batch))
            assert not out[len(new_rows) :].any()


def check_profiling_run_reserves_the_workspace(config, layer):
    with mock.patch.dict(_planner._workspaces, clear=True) as workspaces:
        with set_forward_context(None, config):
            assert not layer(torch.arange(7)).any()
        (reserved,) = workspaces.values()
        run_steps(Rig(config), [layer])
        assert next(iter(workspaces.values())) is reserved
