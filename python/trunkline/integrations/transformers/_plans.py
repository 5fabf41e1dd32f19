"""One plan for each step and kind of layer."""

from typing import Any

from torch import Tensor

import trunkline as tl
from trunkline.integrations.transformers._model import LayerShape
from trunkline.integrations.transformers._patterns import Pattern
from trunkline.integrations.transformers._pool import Pool


class Plans:
    """Attention over a pool, for as long as that does not grow."""

    def __init__(self, pool: Pool, capacity: tuple[int, int] | None = None) -> None:
        self._pool, self._capacity = pool, capacity
        self._plans: dict[tuple[LayerShape, Pattern], tl.Plan] = {}
        self._batch: dict[str, Any] = {}

    def update(self, block_table: Any, seq_lens: Any, cu_seqlens_q: Any = None) -> None:
        self._batch = {
            "block_table": block_table,
            "seq_lens": seq_lens,
            "cu_seqlens_q": cu_seqlens_q,
        }
        for plan in self._plans.values():
            plan.update(**self._batch)

    def attend(self, layer: int, pattern: Pattern, q: Tensor, **options: Any) -> Any:
        """With `k` and `v` among the options, it first writes them into the pool."""
        k_cache, v_cache = self._pool.views(layer)
        shape = self._pool.shapes[layer]
        plan = self._plans.get((shape, pattern))
        if plan is None:
            plan = self._plans[shape, pattern] = tl.plan(
                q, k_cache, v_cache, **self._batch, **pattern._asdict(), capacity=self._capacity
            )
        return plan.run(q, k_cache, v_cache, **options)
