"""What the modules for FlashAttention 2 and 3 have in common."""
