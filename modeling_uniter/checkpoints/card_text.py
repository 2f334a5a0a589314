"""Markdown for cards. Whatever came from a user goes through `code`, and so stays text."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from huggingface_hub import CardData

from ..runtime.files import PathLike, replacing

CARD = "README.md"
MARK = "<!-- Written by modeling_uniter, which replaces this card when it replaces the files beside it. -->"
CITATION = """```bibtex
@inproceedings{chen2020uniter,
  title={{UNITER}: UNiversal Image-TExt Representation Learning},
  author={Chen, Yen-Chun and Li, Linjie and Yu, Licheng and El Kholy, Ahmed and Ahmed, Faisal and Gan, Zhe and
          Cheng, Yu and Liu, Jingjing},
  booktitle={ECCV},
  year={2020}
}
```"""


def code(value: Any) -> str:
    text = " ".join(str(value).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def public_name(name: Any) -> str:
    """A Hub name as it is, and of a path only the end: the rest would tell of the user's machine."""
    is_path = os.path.isabs(name) or os.path.exists(name) or str(name).count("/") > 1
    return PurePath(os.path.abspath(name)).name if is_path else str(name)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([cell.replace("|", "\\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def describe_extractor(settings: Mapping[str, Any] | None, width: int) -> str:
    if settings is None:
        return f"Features of width {width}, from an extractor that is not recorded"
    details = [
        code(f"{name}={public_name(value) if isinstance(value, str) and os.path.isabs(value) else value}")
        for name, value in settings.items()
        if name != "name" and value is not None
    ]
    return f"The {code(settings['name'])} extractor: {', '.join(details)}"


def write_markdown(folder: PathLike, data: CardData, text: str) -> None:
    with replacing(os.path.join(folder, CARD)) as stream:
        stream.write(f"---\n{data.to_yaml()}\n---\n\n{text.strip()}\n")
