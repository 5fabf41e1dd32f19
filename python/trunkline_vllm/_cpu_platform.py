"""Lets vLLM's CPU platform select a plugin's back end, as its CUDA platform does."""

from collections.abc import Container
from typing import Any

from vllm.logger import init_logger

_logger = init_logger("vllm.trunkline")  # vLLM prints only the loggers below its own


def honour_selection(platform: Any, names: Container[str]) -> None:
    """Wraps two methods of the class `platform`. They act as before unless one of `names` is
    selected. Without this, the platform would log the selection and ignore it."""
    select_own = platform.get_attn_backend_cls
    configure_own = platform.check_and_update_config

    def is_named(backend: Any) -> bool:
        return backend is not None and backend.name in names

    def select(selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> Any:
        if not is_named(selected_backend):
            return select_own(selected_backend, attn_selector_config, num_heads)
        reasons = selected_backend.get_class().validate_configuration(
            device_capability=None, **attn_selector_config._asdict()
        )
        if reasons:
            raise ValueError(
                f"The attention back end {selected_backend.name} cannot run "
                f"{attn_selector_config}: {'; '.join(reasons)}. Change those settings, or choose "
                "another back end."
            )
        return selected_backend.get_path()

    def configure(vllm_config: Any) -> None:
        model = vllm_config.model_config
        if not (is_named(vllm_config.attention_config.backend) and model and model.use_mla):
            configure_own(vllm_config)
            return
        # The platform overrides these for the sake of its own MLA kernel. Without prefix caching,
        # no two requests would hold the same block.
        cache, scheduler = vllm_config.cache_config, vllm_config.scheduler_config
        caching = cache.enable_prefix_caching, cache.block_size
        chunking = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
        cache.enable_prefix_caching = False  # or it refuses a hybrid model
        configure_own(vllm_config)
        cache.enable_prefix_caching, cache.block_size = caching
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = chunking
        _logger.info_once("TRUNKLINE_MLA keeps prefix caching, chunking and block size as given.")

    platform.get_attn_backend_cls = staticmethod(select)
    platform.check_and_update_config = staticmethod(configure)
