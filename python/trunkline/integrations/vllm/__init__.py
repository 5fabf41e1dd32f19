"""Attention back ends for vLLM. The package `trunkline_vllm` makes them known to it."""
