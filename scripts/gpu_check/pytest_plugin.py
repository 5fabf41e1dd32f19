"""Narrows the Python tests to those that use a GPU and download nothing."""

from pathlib import Path

import pytest

from trunkline.integrations._versions import transformers_problem


def _is_wanted(item: pytest.Item) -> bool:
    fixtures = getattr(item, "fixturenames", ())
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    on_gpu = "cuda" in fixtures or parameters.get("device") == "cuda"
    return on_gpu and "real_layer" not in fixtures


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--shard", default="0/1", help="I/N runs every Nth test, from the Ith")


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """transformers is too large to be brought along to a machine without a network."""
    is_left_out = collection_path.name.startswith("test_transformers") and transformers_problem()
    return True if is_left_out else None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    index, count = map(int, config.getoption("shard").split("/"))
    items[:] = list(filter(_is_wanted, items))[index::count]
