"""Attention layers run as vLLM's model runner runs them, but on batches that a test chooses.

The configuration, the layers, the cache's allocation, the groups and the metadata are vLLM's own.
"""

import contextlib
import tempfile
from typing import NamedTuple

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.worker.gpu import attn_utils

DEVICE = torch.device(current_platform.device_type)
PREFIX, LONGEST, MAX_REQUESTS, MAX_TOKENS = 512, 768, 8, 512
SEQUENCES = 4  # the last has a prefix of its own
ROWS = SEQUENCES * LONGEST


class Request(NamedTuple):
    sequence: int
    length: int
    queries: int

    def rows(self):
        """For each of its tokens, a number below ROWS. Tokens of the common prefix share theirs."""
        positions = torch.arange(self.length)
        is_common = (positions < PREFIX) & (self.sequence < SEQUENCES - 1)
        return positions + ~is_common * self.sequence * LONGEST

    def new_rows(self):
        return self.rows()[self.length - self.queries :]


def requests(*triples):
    return [Request(*triple) for triple in triples]


# In vLLM's order, with the fewest queries first.
PREFILLS = [
    requests((0, 300, 300)),
    requests((3, 5, 5), (0, 519, 219)),
    requests((0, 520, 1), (3, 6, 1), (1, 532, 20), (2, 662, 150)),
]
DECODE = requests((2, 663, 1), (0, 521, 1), (3, 7, 1), (1, 533, 1))
SPECULATION = requests((1, 534, 1), (0, 524, 3), (2, 666, 3))
STEPS = [*PREFILLS, DECODE, SPECULATION]


def configure(model, **arguments):
    defaults = {
        "dtype": "float16",
        "block_size": 16,
        "max_model_len": LONGEST,
        "max_num_seqs": MAX_REQUESTS,
        "max_num_batched_tokens": MAX_TOKENS,
        "num_gpu_blocks_override": 2 * ROWS // 16 + 1,
        "enforce_eager": True,
        "skip_tokenizer_init": True,
    }
    return EngineArgs(model, **defaults | arguments).create_engine_config()


@contextlib.contextmanager
def one_rank(config):
    """The surroundings in which a worker builds and runs its model."""
    with (
        tempfile.TemporaryDirectory() as folder,
        set_current_vllm_config(config),
        torch.no_grad(),
    ):
        init_distributed_environment(1, 0, f"file://{folder}/ranks", 0, "gloo")
        initialize_model_parallel()
        try:
            yield
        finally:
            destroy_model_parallel()
            destroy_distributed_environment()


@contextlib.contextmanager
def building(config):
    with set_default_torch_dtype(config.model_config.dtype), DEVICE:
        yield


class Rig:
    """Gives a cache to the layers that were built under `config`."""

    def __init__(self, config, layout="LBNHC"):
        self.config = config
        self.layers = config.compilation_config.static_forward_context
        config.cache_config.kv_cache_layout = layout
        specs = [attn_utils.get_kv_cache_layer_configs(config)]
        groups = get_global_kv_cache_groups(config, specs)
        _, (self.cache_config,) = plan_kv_cache(config, specs, [1 << 30], groups)
        self.groups, _, self.block_sizes = attn_utils.init_attn_backend(
            self.cache_config, config, DEVICE
        )
        self.caches = attn_utils.init_kv_cache(
            self.layers, self.cache_config, DEVICE, self.block_sizes, config
        )
        for cache in self.caches.values():
            cache.fill_(0x7F if cache.dtype == torch.uint8 else torch.nan)

        # Persistent, as the runner's are. Block 0 is the null block.
        def buffer(*shape, dtype=torch.int32):
            return torch.zeros(shape, dtype=dtype, device=DEVICE)

        self.starts, self.lengths = buffer(MAX_REQUESTS + 1), buffer(MAX_REQUESTS)
        self.tables = [buffer(MAX_REQUESTS, LONGEST // size) for size in self.block_sizes]
        self.slots = buffer(len(self.tables), MAX_TOKENS, dtype=torch.int64)
        order = torch.Generator().manual_seed(0)
        blocks = torch.randperm(self.cache_config.num_blocks - 1, generator=order) + 1
        self.blocks = blocks.chunk(len(self.tables))

    def load(self, batch):
        """Writes a batch into the buffers, and returns the rows of its query tokens."""
        padded = batch + [Request(0, 0, 0)] * (MAX_REQUESTS - len(batch))
        self.lengths.copy_(torch.tensor([request.length for request in padded]))
        self.starts[1:] = torch.tensor([request.queries for request in padded]).cumsum(0)
        new_rows = torch.cat([request.new_rows() for request in batch])
        for table, slots, blocks, size in zip(
            self.tables, self.slots, self.blocks, self.block_sizes, strict=True
        ):
            table.fill_(2**30)  # stale entries
            for row, request in zip(table, batch, strict=False):
                own = blocks[request.rows()[::size] // size]
                row[: len(own)] = own
            slots.fill_(-1)
            slots[: len(new_rows)] = blocks[new_rows // size] * size + new_rows % size
        return new_rows

    def build(self, requests, tokens, **options):
        """The metadata of the loaded batch, with any padding that these sizes imply."""
        starts, lengths = self.starts[: requests + 1].cpu(), self.lengths.cpu()
        self.tokens = tokens
        self.metadata = attn_utils.build_attn_metadata(
            self.groups,
            requests,
            tokens,
            self.starts[: requests + 1],
            starts,
            int(starts.diff().max()),
            self.lengths,
            int(lengths.max()),
            [table[:requests] for table in self.tables],
            self.slots[:, :tokens],
            self.cache_config,
            seq_lens_cpu_upper_bound=lengths,
            **options,
        )

    def prepare(self, batch, **options):
        rows = self.load(batch)
        self.build(len(batch), len(rows), **options)
        return rows

    def forward_pass(self):
        slots = self.slots[:, : self.tokens]
        by_layer = attn_utils.build_slot_mappings_by_layer(slots, self.cache_config)
        return set_forward_context(self.metadata, self.config, slot_mapping=by_layer)

    def plans(self):
        builders = [group.get_metadata_builder() for groups in self.groups for group in groups]
        return [plan for builder in builders for plan in builder.planner.plans.values()]


def padded(rows, tokens):
    return torch.cat([rows, rows.new_zeros(tokens - len(rows))])
