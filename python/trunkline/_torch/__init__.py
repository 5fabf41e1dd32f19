"""trunkline under PyTorch's autograd and compiler. Each module here imports PyTorch."""
