"""The versions of other libraries that the integrations are written for."""

from importlib.metadata import PackageNotFoundError, version

TRANSFORMERS = (5, 27)


def transformers_problem() -> str:
    """Why transformers cannot be used, and the remedy. Empty if it can."""
    remedy = "pip install 'trunkline[transformers]'"
    try:
        found = version("transformers")
    except PackageNotFoundError:
        return f"transformers is not installed: {remedy}"
    if tuple(map(int, found.split(".")[:2])) < TRANSFORMERS:
        least = ".".join(map(str, TRANSFORMERS))
        return f"transformers is {found}, but trunkline needs {least} or later: {remedy}"
    return ""
