"""Telling a user's mistake, which prints as one line, from a fault of ours, which keeps its traceback."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..processing.errors import UserError

__all__ = ["MISTAKES", "MissingExtra", "UserError", "refusals_as_mistakes"]

MISTAKES = (UserError, OSError)


class MissingExtra(UserError, ImportError):
    """A feature needs a library that is not installed."""


@contextmanager
def refusals_as_mistakes(source: object, kinds: tuple[type[Exception], ...] = (ValueError,)) -> Iterator[None]:
    """Around one call in which another library checks what the user gave in `source`."""
    try:
        yield
    except UserError:
        raise
    except kinds as error:
        raise UserError(f"{source}: {error}") from error


def extra_module(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise MissingExtra(f"This needs {name}. In the project's folder, run: pip install '.[{extra}]'") from error
