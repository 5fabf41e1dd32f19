"""Decode several samples of one prompt, which all hold the prompt's pages."""

import numpy as np

import trunkline as tl

SAMPLES, STEPS, LAYERS = 8, 4, 2
HEADS, KV_HEADS, DIM = 8, 2, 64
PAGE_SIZE, PROMPT_PAGES = 16, 64
PROMPT_TOKENS = PROMPT_PAGES * PAGE_SIZE

rng = np.random.default_rng(0)


def activations(tokens: int, heads: int) -> np.ndarray:
    """Stands in for a model's projections."""
    return rng.standard_normal((tokens, heads, DIM)).astype(np.float16)


# Each layer has a K and a V cache: the prompt's pages, then one page per sample.
caches = np.empty((LAYERS, 2, PROMPT_PAGES + SAMPLES, PAGE_SIZE, KV_HEADS, DIM), np.float16)
for k_cache, v_cache in caches:
    k, v = activations(PROMPT_TOKENS, KV_HEADS), activations(PROMPT_TOKENS, KV_HEADS)
    tl.append(k, v, k_cache, v_cache, np.arange(PROMPT_TOKENS))

own_pages = PROMPT_PAGES + np.arange(SAMPLES)
block_table = np.array([[*range(PROMPT_PAGES), page] for page in own_pages])
seq_lens = np.full(SAMPLES, PROMPT_TOKENS)

# A plan reads only the shapes of q and the caches, and finds the sharing in the table.
plan = tl.plan(activations(SAMPLES, HEADS), *caches[0], block_table, seq_lens)

for step in range(STEPS):
    seq_lens += 1  # lengths include the token being decoded
    plan.update(block_table, seq_lens)
    for k_cache, v_cache in caches:
        q, k, v = (activations(SAMPLES, heads) for heads in (HEADS, KV_HEADS, KV_HEADS))
        tl.append(k, v, k_cache, v_cache, own_pages * PAGE_SIZE + step)
        out = plan.run(q, k_cache, v_cache)

print(plan)

unshared = tl.paged_attention(q, k_cache, v_cache, block_table, seq_lens, share=False)
np.testing.assert_allclose(out, unshared, atol=1e-3, equal_nan=False)
print("The result is the same as with sharing off, up to rounding.")
