"""These tests need vLLM: docs/vllm.md. It reads most of its settings as it is imported."""

import contextlib
import gc
import os

import pytest
import torch

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
)
if os.environ.get("VLLM_TARGET_DEVICE") == "cpu" or not torch.cuda.is_available():
    # PyPI has vLLM's CUDA build. Its Python runs on the CPU platform, with the Triton kernels of
    # its model runner interpreted. It accepts a Triton without a driver if no GPU is visible.
    os.environ.update(
        VLLM_TARGET_DEVICE="cpu",
        TRITON_INTERPRET="1",
        CUDA_VISIBLE_DEVICES="",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
    )


def pytest_collection_finish():
    gc.freeze()  # or each of vLLM's full collections walks through all of its modules


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    import models

    return {
        make.__name__: models.save(make(), tmp_path_factory.mktemp(make.__name__))
        for make in (models.qwen, models.gemma, models.deepseek)
    }


@pytest.fixture
def start_rank(folders):
    """Makes vLLM's configuration for a model and engine arguments, and keeps it current."""
    import rig

    with contextlib.ExitStack() as stack:

        def start(model, **arguments):
            config = rig.configure(folders[model], **arguments)
            stack.enter_context(rig.one_rank(config))
            return config

        yield start
