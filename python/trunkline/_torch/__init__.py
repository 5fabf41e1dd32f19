"""The operators, through which PyTorch's autograd and compiler see the calls."""

import torch

if torch.__version__ < "2.6":
    raise ImportError(
        f"PyTorch is {torch.__version__}, whose compiler loses an operator's writes to views. "
        "Install 2.6 or later, or call trunkline outside torch.compile and without gradients."
    )
