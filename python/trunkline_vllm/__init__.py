"""trunkline's entry point in vLLM, for `--attention-backend TRUNKLINE` and `TRUNKLINE_MLA`.

vLLM calls `register` in each of its processes, whatever back end is chosen. So this package stands
apart from trunkline, which is imported only when one of the two is selected.
"""

from typing import Any

# vLLM's attention interface changes with each minor version.
VLLM_SERIES = (0, 36)

BACKENDS = {
    "TRUNKLINE": "trunkline.integrations.vllm.gqa.TrunklineBackend",
    "TRUNKLINE_MLA": "trunkline.integrations.vllm.mla.TrunklineMLABackend",
}


def register() -> None:
    """Adds the back ends to vLLM's list. Under another series of vLLM, it does nothing."""
    import vllm

    if vllm.__version_tuple__[:2] != VLLM_SERIES:
        return

    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if BACKENDS.keys() <= AttentionBackendEnum.__members__.keys():
        return
    for name, path in BACKENDS.items():
        member = AttentionBackendEnum.register(name, path)
        # A spawned process unpickles its configuration before it loads any plugin.
        member.__reduce_ex__ = lambda _protocol, name=name: (_registered, (name,))
    if current_platform.is_cpu():
        from trunkline_vllm._cpu_platform import honour_selection

        honour_selection(type(current_platform), BACKENDS)


def _registered(name: str) -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register()
    return AttentionBackendEnum[name]
