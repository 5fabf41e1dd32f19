"""ALiBi as FlashInfer has it."""

import torch
from torch import Tensor


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """The paper's. Heads beyond a power of two take every other slope of the next power."""
    power = 1 << (heads.bit_length() - 1)
    numbers = torch.arange(1, heads + 1, dtype=torch.float32, device=device)
    steps = torch.where(numbers <= power, numbers, numbers - power - 0.5)
    return torch.exp2(steps * (-8 / power))


def lse_shift(slopes: Tensor, seq_lens: Tensor, q_len: int) -> Tensor:
    """What FlashInfer's natural LSE has beyond trunkline's, as [tokens, heads].

    It measures a key's distance not from the query's position, but from its number in the request.
    """
    first_positions = (seq_lens - q_len)[:, None].expand(-1, q_len)
    return first_positions.reshape(-1, 1) * slopes
