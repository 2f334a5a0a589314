"""What a checkpoint remembers of how it was fed, so that it is fed in the same way later."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Literal, Self

import numpy as np

from ..model.configuration_uniter import UniterConfig
from ..runtime.errors import UserError
from .columns import INPUT_IDS, TEXT, Column
from .examples import Examples
from .table_files import plain_name
from .tables import SPLIT, Table

logger = logging.getLogger(__name__)

_TEXT_COLUMNS = (TEXT.name, INPUT_IDS.name)


def for_training(table: Table, columns: Sequence[Column]) -> Table:
    """Finds an optional text under its other usual names, and says which columns are used and which ignored."""
    text = next((column for column in columns if column.name == TEXT.name and not column.required), None)
    found = table.aliases_of(text) if text and not table.has(INPUT_IDS.name) else []
    if len(found) > 1:
        raise UserError(
            f"{table.name} has no column `text`, and `{found[0]}` or `{found[1]}` could be it. Choose with "
            f"--column text=NAME, take both with --column text={found[0]}+{found[1]}, or train on the photos alone "
            f"with --column text=."
        )
    table = table.mapped({TEXT.name: found[0]} if found else {})
    ours = table.their_names([*(column.name for column in columns), SPLIT])
    used = {name: ours[plain_name(name)] for name in table.header if plain_name(name) in ours}
    described = ", ".join(name if plain_name(name) == role else f"{name} (as {role})" for name, role in used.items())
    ignored = ", ".join(name for name in table.header if name and name not in used)
    logger.info("%s: using the columns %s; ignoring %.300s.", table.name, described, ignored or "none")
    if text and ignored and {*used.values(), *table.columns}.isdisjoint(_TEXT_COLUMNS):
        logger.warning(
            "%s has no `text`, so only its photos are used. If one of %.300s is the text, give --column text=NAME.",
            *(table.name, ignored),
        )
    return table


@dataclass(frozen=True)
class TrainingInputs:
    """The config's `training_inputs`. The defaults, for a checkpoint that has none, ask for nothing.

    Args:
        columns: Our column names to those of the training table.
        text: In how many rows there was one.
        selection: The options that chose the boxes of an image database.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    list_separator: str | None = None
    text: Literal["all", "some", "none"] | None = None
    extra_regions: bool = False
    selection: Mapping[str, float] | None = None

    @classmethod
    def of(cls, config: UniterConfig) -> Self:
        stored = config.training_inputs or {}
        return cls(**{known.name: stored[known.name] for known in fields(cls) if known.name in stored})

    @classmethod
    def used_by(cls, corpora: Sequence[Examples], selection: Mapping[str, float] | None = None) -> Self:
        reading, has_text = corpora[0].reading, np.concatenate(list(map(_has_text, corpora)))
        columns = {ours: theirs for ours, theirs in reading.get("columns", {}).items() if theirs}
        text: Literal["all", "some", "none"] = "all" if has_text.all() else "some" if has_text.any() else "none"
        extra_regions = all(corpus.extra is not None for corpus in corpora)
        return cls(columns, reading.get("list_separator"), text, extra_regions, selection)

    def to_dict(self) -> dict[str, object]:
        return asdict(self)

    @property
    def max_regions(self) -> int | None:
        if not self.selection:
            return None
        return int(self.selection["num_bb" if self.selection["conf_th"] == -1 else "max_bb"])

    def reading(self, table: Table, columns: Sequence[Column]) -> Table:
        """The table, read as the training table was unless it is told otherwise."""
        names = {SPLIT, *(column.name for column in columns)}
        table = table.mapped({ours: theirs for ours, theirs in self.columns.items() if ours in names})
        table = table.changed(list_separator=table.list_separator or self.list_separator)
        if TEXT.name not in names:
            return table
        if self.text == "none":
            if table.has(table.columns.get(TEXT.name) or TEXT.name):
                logger.info("%s: its text is ignored, since the model was trained on photos alone.", table.name)
            return table.changed(columns={**table.columns, TEXT.name: ""})
        if self.text == "some" and TEXT.name not in table.columns and not any(map(table.has, _TEXT_COLUMNS)):
            raise self._missing_text(table.name)
        return table

    def require_text(self, examples: Examples) -> None:
        if self.text == "all" and not (has_text := _has_text(examples)).all():
            raise self._missing_text(examples.where(int(has_text.argmin())))

    def text_for(self, text: str | None, where: str) -> str | None:
        """What the model is to be given for one example's text."""
        if self.text == "all" and not (text and text.strip()):
            raise self._missing_text(where)
        return None if self.text == "none" else text

    def require_extra_regions(self, given: bool) -> None:
        if self.extra_regions and not given:
            raise UserError(
                "The model was trained with --extra-regions, and would score other inputs without them. "
                "Give `evaluate` or `predict` both --regions and --extra-regions."
            )

    def _missing_text(self, where: str) -> UserError:
        return UserError(
            f"{where}: there is no text, and the model was trained with one, from the column "
            f"`{self.columns.get(TEXT.name, TEXT.name)}`. Give the text, or name its column with --column text=NAME."
        )


def _has_text(examples: Examples) -> np.ndarray:
    present = [name for name in _TEXT_COLUMNS if name in examples.table.column_names]
    return np.any([examples.table[name].is_valid().to_numpy() for name in present] or [np.ones(len(examples))], axis=0)
