import gc
import os

import pytest
import torch

import trunkline as tl

HAS_GPU = torch.cuda.is_available() and any(gpu.supported for gpu in tl.info().gpus[:1])

# Inductor's own loops need not be fast. Finding vector instructions for them, and compiling their
# headers, would take longer than any test.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all of PyTorch


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(params=["cpu", "cuda"] if HAS_GPU else ["cpu"])
def device(request):
    return request.param


@pytest.fixture
def cuda():
    if not HAS_GPU:
        pytest.skip("needs a supported GPU")
    return "cuda"


@pytest.fixture(autouse=True)
def _default_settings():
    yield
    tl.set_isa("")
    tl.set_gpu_kernel(None)
    tl.set_num_threads(0)
    tl.force_fallback(False)
