"""Libraries that only some features need."""

import importlib
from typing import Any

from .errors import MissingExtra


def extra_module(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise MissingExtra(f"This needs {name}. In the project's folder, run: pip install '.[{extra}]'") from error
