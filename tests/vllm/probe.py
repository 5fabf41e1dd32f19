"""An extension of vLLM's worker, which each rank imports before it starts."""

import torch
from vllm.platforms import current_platform

if current_platform.is_cpu() and not hasattr(torch.ops._C, "init_cpu_memory_env"):
    # The one compiled operator that the engine cannot start without. It binds memory to a NUMA
    # node, and is not in vLLM's CUDA build.
    _library = torch.library.Library("_C", "FRAGMENT")
    _library.define("init_cpu_memory_env(int[] nodes) -> ()")
    _library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")


class Probe:
    def kv_bytes_saved(self):
        """By each of this rank's plans, in the last step."""
        groups = [group for groups in self.model_runner.attn_groups for group in groups]
        planners = [group.get_metadata_builder().planner for group in groups]
        return [plan.stats.kv_bytes_saved for each in planners for plan in each.plans.values()]
