"""Importing this registers the operators, `torch.ops.trunkline.*`.

The public calls do so by themselves when they first need one.
"""

from trunkline._torch import gradient_operators, operators  # noqa: F401

__all__: list[str] = []
