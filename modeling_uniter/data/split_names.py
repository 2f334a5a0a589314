"""Which of a table's splits a use of it takes."""

import unicodedata
from collections.abc import Collection
from typing import Literal

from ..runtime.errors import UserError
from .table_files import plain_name

Role = Literal["train", "validation", "evaluation", "test", "held out"]

ALL = "all"
_SPELLINGS = {"training": "train", "testing": "test"} | dict.fromkeys(("valid", "val", "dev"), "validation")
_FLAGS = {"train": "--train-split", "validation": "--validation-split", "held out": "--evaluation-split"}


def split_name(cell: object) -> str:
    return _SPELLINGS.get(name := plain_name(unicodedata.normalize("NFKC", str(cell)).strip(" .'\"")), name)


def is_held_out(split: str) -> bool:
    return split_name(split).startswith(("validation", "test"))


def splits_called(name: str, splits: Collection[str]) -> list[str]:
    return [name] if name in splits else [split for split in splits if split_name(split) == split_name(name)]


def choose_splits(splits: Collection[str], asked: str | None, role: Role | None, table: str) -> list[str]:
    """Those `asked` for, between commas, or else the role's. Training never takes an evaluation split unasked."""
    listed = f"{', '.join(splits):.200}"
    if asked is not None:
        if chosen := splits_called(asked, splits) or (list(splits) if plain_name(asked) == ALL else []):
            return chosen
        found = {name.strip(): splits_called(name, splits) for name in asked.split(",")}
        missing = [name for name in found if not found[name]]
        if missing and (len(splits) > 1 or len(missing) == len(found)):
            raise UserError(f"{table} has no split '{missing[0]}'. It has: {listed}.")
        return [split for split in splits if any(split in named for named in found.values())]
    if role == "held out":
        return [split for split in splits if split_name(split) != "train"] or list(splits)
    for name in ("validation", "test") if role == "evaluation" else filter(None, [role]):
        if chosen := splits_called(name, splits):
            return chosen
    first, *others = splits
    if others or (role == "train" and is_held_out(first)):
        flag = _FLAGS.get(role or "", "--split")
        raise UserError(f"{table} has the splits {listed}. Name those to use with {flag}, or give {flag} {ALL}.")
    return [first]
