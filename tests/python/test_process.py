"""Imports, threads and forks. This file imports no torch, since fresh processes import it."""

import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import trunkline as tl
from batches import assert_near, assert_near_reference, make_batch, reference


def run_fresh(function, before="pass", **environment):
    """Runs a function of this file in a new interpreter. The timeout turns a hang into an error."""
    return subprocess.run(
        [
            sys.executable,
            "-c",
            f"{before}; import test_process; test_process.{function.__name__}()",
        ],
        cwd=Path(__file__).parent,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )


def assert_passes(function, before="pass", **environment):
    process = run_fresh(function, before, **environment)
    assert process.returncode == 0, process.stderr


@cache
def large_batch():
    """Enough for several threads, with its fp64 result, which takes far longer than a run."""
    batch = make_batch(4096, (0, 30), heads=(8, 4), dim=128)
    return batch, reference(batch)[0]


def decode(plan=None):
    batch, expected = large_batch()
    plan = plan or tl.plan(*batch)
    assert_near(plan.run(*batch.layer), expected, batch.q.dtype)
    return plan.stats


def decode_and_then_compile():
    decode()
    assert "torch" not in sys.modules
    import torch

    from tensors import to_numpy, to_torch

    batch = make_batch()
    attend = torch.compile(
        lambda *batch: tl.paged_attention(*batch), backend="eager", fullgraph=True
    )
    assert "trunkline._torch" not in sys.modules
    for call in (attend, tl.paged_attention):
        assert_near_reference(to_numpy(call(*to_torch(batch))), batch)


def test_torch_may_come_later_and_tracing_registers_the_operators():
    assert_passes(decode_and_then_compile)


def test_ml_dtypes_is_imported_only_for_its_own_dtypes():
    program = """
import sys, numpy as np, trunkline as tl
tl.attention(*np.zeros((3, 1, 2, 1, 8), np.float16))
assert "ml_dtypes" not in sys.modules
assert tl.PagedCache(1, 1, 8, dtype="bfloat16").k_cache().dtype.name == "bfloat16"
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_works_without_torch_or_a_gpu():
    assert_passes(decode, "import sys; sys.modules['torch'] = None", CUDA_VISIBLE_DEVICES="")


def use_an_older_torch():
    """The installed one, under another number and without what that version lacks."""
    import torch

    from tensors import to_numpy, to_torch

    torch.__version__ = type(torch.__version__)(os.environ["PRETENDED_VERSION"])
    batch = make_batch()
    q, k, v, *tables = to_torch(batch)
    if torch.__version__ < "2.3":
        del torch.compiler.is_compiling
        for call in (tl.paged_attention, tl.plan):
            with pytest.raises(ImportError, match=r"PyTorch is 2\.2\.2.* 2\.3 or later"):
                call(q, k, v, *tables)
        assert_near_reference(tl.paged_attention(*batch, scale=np.float32(0.125)), batch)
    else:
        assert_near_reference(to_numpy(tl.paged_attention(q, k, v, *tables)), batch)
        assert_near_reference(to_numpy(tl.plan(q, k, v, *tables).run(q, k, v)), batch)
    for call in (
        lambda: tl.attention(k.requires_grad_(), k, v),
        lambda: import_module("trunkline.torch_ops"),
    ):
        with pytest.raises(ImportError, match=r"Install 2\.6 or later"):
            call()


@pytest.mark.parametrize("version", ["2.2.2", "2.5.1+cu124"])
def test_an_older_torch_works_or_is_named(version):
    assert_passes(use_an_older_torch, PRETENDED_VERSION=version)


def follow_the_threads_of_torch():
    import torch

    for threads in (1, 3):
        torch.set_num_threads(threads)
        assert tl.info().threads == threads


def test_shares_one_thread_pool_with_torch():
    assert_passes(follow_the_threads_of_torch, "import torch")


def decode_on_the_baseline():
    assert decode().kernel == "baseline"


def test_the_environment_chooses_the_instruction_set():
    assert_passes(decode_on_the_baseline, TRUNKLINE_ISA="baseline")
    assert "TRUNKLINE_ISA" in run_fresh(decode, TRUNKLINE_ISA="mmx").stderr


def decode_then_fork():
    tl.set_num_threads(4)
    assert decode().workers > 1
    inherited = tl.plan(*large_batch()[0])

    def in_both():
        decode()
        decode(inherited)

    child = multiprocessing.get_context("fork").Process(target=in_both, daemon=True)
    child.start()
    in_both()
    child.join(60)
    assert child.exitcode == 0


def test_a_fork_after_threads_works_in_both_processes():
    assert_passes(decode_then_fork)


def keep_running_in_the_background():
    batch, _ = large_batch()
    plan, started = tl.plan(*batch), threading.Event()

    def run_forever():
        while True:
            plan.run(*batch.layer)
            started.set()

    threading.Thread(target=run_forever, daemon=True).start()
    started.wait()
    return plan


def test_the_process_exits_cleanly_while_a_daemon_thread_is_in_a_call():
    assert_passes(keep_running_in_the_background)


def fork_while_a_plan_is_running():
    plan = keep_running_in_the_background()
    for _ in range(3):
        child = multiprocessing.get_context("fork").Process(
            target=decode, args=(plan,), daemon=True
        )
        child.start()
        child.join(30)
        assert child.exitcode == 0


def test_a_forked_child_can_use_a_plan_that_was_running():
    assert_passes(fork_while_a_plan_is_running)


def decode_from_four_callers_on_one_core():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    tl.set_num_threads(16)
    decode()
    with ThreadPoolExecutor(4) as callers:
        for future in [callers.submit(decode) for _ in range(4)]:
            future.result()


@pytest.mark.skipif(sys.platform != "linux", reason="sets the CPU affinity")
def test_fewer_threads_than_asked_for():
    assert_passes(decode_from_four_callers_on_one_core, OMP_THREAD_LIMIT="2")


def test_callers_of_one_plan_take_turns():
    batch = make_batch(1024)
    plan = tl.plan(*batch, num_splits=4)
    queries = [batch.q * np.float16(factor) for factor in (1, -1, 2, 0.5)] * 25

    def step(q):
        plan.update(*batch.tables)
        return plan.run(q, batch.k_cache, batch.v_cache)

    with ThreadPoolExecutor(4) as callers:
        together = list(callers.map(step, queries))
    assert np.array_equal(together, [step(q) for q in queries])
