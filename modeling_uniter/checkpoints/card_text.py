"""Markdown for cards. Whatever came from a user goes through `code`, and so stays text."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath

from ..runtime.files import PathLike


def code(value: object) -> str:
    text = " ".join(str(value).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def public_name(name: PathLike) -> str:
    """A Hub name as it is, and of a path only the end: the rest would tell of the user's machine."""
    is_path = os.path.isabs(name) or os.path.exists(name) or str(name).count("/") > 1
    return PurePath(os.path.abspath(name)).name if is_path else str(name)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Empty if there are no rows."""
    lines = [header, ["---"] * len(header), *([cell.replace("|", "\\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if lines[2:] else ""


def describe_extractor(settings: Mapping[str, object] | None, width: int) -> str:
    if settings is None:
        return f"Features of width {width}, from an extractor that is not recorded"
    details = [
        code(f"{name}={public_name(value) if isinstance(value, str) and os.path.isabs(value) else value}")
        for name, value in settings.items()
        if name != "name" and value is not None
    ]
    return f"The {code(settings['name'])} extractor: {', '.join(details)}"
