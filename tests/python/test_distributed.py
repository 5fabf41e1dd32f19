"""A context that two processes hold between them."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples/context_parallel.py"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def test_two_ranks_agree_with_one_device(device, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    meeting = (tmp_path / "meeting").as_uri()
    command = [sys.executable, EXAMPLE, "--device", device, "--init-method", meeting]
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
            process = subprocess.Popen(
                command, env=os.environ | LOOPBACK | place, stdout=subprocess.PIPE, text=True
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)  # or it would wait for a rank that has failed
        outputs = [process.communicate(timeout=300)[0] for process in ranks]
    assert [process.returncode for process in ranks] == [0, 0]
    for output in outputs:
        assert "agrees with one device" in output
        assert "1024 tokens shared by 3 requests" in output
