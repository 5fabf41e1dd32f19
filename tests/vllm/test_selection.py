"""How vLLM finds the back ends, and what it is told that they cannot do."""

import pickle
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig, get_attn_backend

import trunkline_vllm as plugin
from rig import DEVICE, configure

on_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="tests vLLM's CPU platform")


@pytest.fixture(autouse=True)
def _plugins():
    load_general_plugins()  # through the installed entry point


@pytest.fixture
def unregistered(monkeypatch):
    """vLLM's list, as a new process has it."""
    monkeypatch.setattr("vllm.platforms.interface.Platform.is_cpu", lambda _: False)
    for name, path in plugin.BACKENDS.items():
        del AttentionBackendEnum._member_map_[name], AttentionBackendEnum._value2member_map_[path]
        AttentionBackendEnum._member_names_.remove(name)
        delattr(AttentionBackendEnum, name)
    yield
    plugin.register()


@pytest.mark.parametrize("name", plugin.BACKENDS)
def test_names(name):
    plugin.register()  # a second time
    assert AttentionBackendEnum[name].get_class().get_name() == name


def test_command_line(folders):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    given = parser.parse_args(["--model", folders["qwen"], "--attention-backend", "TRUNKLINE"])
    config = EngineArgs.from_cli_args(given).create_engine_config()
    assert config.attention_config.backend is AttentionBackendEnum.TRUNKLINE


def test_selection_reaches_a_process_that_has_loaded_no_plugin(request):
    message = pickle.dumps(AttentionBackendEnum.TRUNKLINE_MLA)
    request.getfixturevalue("unregistered")
    assert pickle.loads(message) is AttentionBackendEnum["TRUNKLINE_MLA"]


def test_entry_point_imports_nothing():
    program = "import sys, trunkline_vllm; assert not {'trunkline', 'numpy'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_registering_imports_no_back_end(unregistered, monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "trunkline"]:
        monkeypatch.delitem(sys.modules, name)
    plugin.register()
    assert "TRUNKLINE" in AttentionBackendEnum.__members__
    assert "trunkline" not in sys.modules


def test_another_version_of_vllm_is_left_alone(unregistered):
    with mock.patch.object(vllm, "__version_tuple__", (0, 37, 0)):
        plugin.register()
    assert "TRUNKLINE" not in AttentionBackendEnum.__members__


@on_cpu
def test_defaults_stay_unless_it_is_selected(start_rank):
    config = start_rank("deepseek", enable_prefix_caching=True)
    assert get_attn_backend(64, torch.float16, "auto").get_name() == "CPU_ATTN"
    latent = get_attn_backend(576, torch.float16, "auto", use_mla=True).get_name()
    assert latent in ("CPU_MLA", "AMX_MLA")
    assert config.cache_config.enable_prefix_caching == (latent == "AMX_MLA")


@on_cpu
def test_latent_model_keeps_its_settings_on_the_cpu(folders):
    config = configure(folders["deepseek"], attention_backend="TRUNKLINE_MLA", block_size=64)
    assert (config.cache_config.enable_prefix_caching, config.cache_config.block_size) == (True, 64)
    scheduler = config.scheduler_config
    assert (scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens) == (True, 512)


def test_refusal_stops_the_selection(start_rank):
    start_rank("qwen", attention_backend="TRUNKLINE")
    with pytest.raises(ValueError, match=r"TRUNKLINE.*fp8_e5m2.*kv_cache_dtype not supported"):
        get_attn_backend(64, torch.float16, "fp8_e5m2")


HOPPER = {"device_capability": DeviceCapability(9, 0)}
MLA = {"backend": "TRUNKLINE_MLA", "use_mla": True, "head_size": 576}
REFUSALS = [
    ({"head_size": 36}, "head_size not supported"),
    ({"kv_cache_dtype": "nvfp4"}, "kv_cache_dtype not supported"),
    ({"kv_cache_dtype": "bfloat16"}, "a bfloat16 cache needs a model of that dtype"),
    ({"use_mla": True}, "this model needs TRUNKLINE_MLA"),
    ({"use_mm_prefix": True}, "multimodal token full attention"),
    ({"use_rswa": True}, "R-SWA"),
    ({"use_dcp": True}, "DCP"),
    ({"use_pcp": True}, "PCP"),
    ({"device_capability": DeviceCapability(7, 5)}, "compute capability"),
    (HOPPER | {"dtype": torch.float32}, "float32 runs only on the CPU"),
    (HOPPER | {"head_size": 512}, "head size 512 is over 256"),
    (HOPPER | {"head_size": 72, "kv_cache_dtype": "fp8"}, "multiples of 16, not 72"),
    pytest.param(HOPPER, "no kernels for this GPU", marks=on_cpu),
    (MLA | {"use_mla": False}, "this model needs TRUNKLINE$"),
    (MLA | {"use_sparse": True}, "sparse not supported"),
    (MLA | {"kv_cache_dtype": "fp8_ds_mla"}, "kv_cache_dtype not supported"),
    (MLA | {"has_sliding_window": True}, "sliding window"),
    (MLA | {"use_non_causal": True}, "non-causal"),
    (MLA | {"use_batch_invariant": True}, "batch invariance"),
    (MLA | {"use_dcp": True}, "DCP"),
    (MLA | {"use_pcp": True}, "PCP"),
]


@pytest.mark.parametrize(("settings", "reason"), REFUSALS)
def test_refusal(settings, reason):
    plain = AttentionSelectorConfig(64, torch.float16, "auto", 16)._asdict()
    settings = plain | {"device_capability": None, "backend": "TRUNKLINE"} | settings
    backend = AttentionBackendEnum[settings.pop("backend")].get_class()
    assert any(re.search(reason, given) for given in backend.validate_configuration(**settings))
