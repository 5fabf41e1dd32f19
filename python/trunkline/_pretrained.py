"""Loading a transformers model that the user has named on the command line."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from trunkline.bench.files import UsageError
from trunkline.integrations._versions import transformers_problem

# For machines that cannot reach the Hub.
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "Qwen/Qwen3-4B": {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
        "tie_word_embeddings": True,
    }
}


def require_transformers() -> None:
    if problem := transformers_problem():
        raise UsageError(problem)
    if not find_spec("torch"):
        raise UsageError("PyTorch is not installed: pip install torch")


@contextmanager
def _loading(what: str, name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load the {what} {name}: {' '.join(str(error).split())}") from None


def load_config(name: str, prefer_packaged: bool = False) -> Any:
    from transformers import AutoConfig

    if prefer_packaged and name in ARCHITECTURES:
        return AutoConfig.for_model(**ARCHITECTURES[name])
    with _loading("model", name):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def longest_sequence(config: Any) -> int | None:
    return getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    with _loading("tokenizer of", name):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def default_dtype(device: str) -> str:
    """Many CPUs have no fast products in half precision."""
    return "float32" if device == "cpu" else "bfloat16"


def load_model(name: str, config: Any, device: str, dtype: str, is_random: bool = False) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    if device != "cpu" and dtype == "float32":
        raise UsageError("--dtype float32 needs --device cpu")
    models: Any = AutoModelForCausalLM
    options = {"dtype": getattr(torch, dtype), "trust_remote_code": False}
    with _loading("model", name):
        if not is_random:
            return models.from_pretrained(name, config=config, **options).to(device)
        with torch.device(device):
            return models.from_config(config, **options).eval()
