"""From the training and validation arguments to parts that cannot leak."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import xxhash

from ..processing.photo import UnreadablePhoto
from ..runtime.errors import UserError
from .columns import Column
from .examples import Examples, photos_aside, same_photos
from .near_duplicates import traits_of
from .photos import PhotoReaders
from .table_photos import Photos, named_photos, without_photos
from .tables import Role, Table, TableSource, as_tables, splits_called

logger = logging.getLogger(__name__)

STRAY_SHARE = 0.02  # of a validation set: published splits hide about so many photos that were saved again


@dataclass
class DataSet:
    """One entry of a recipe's `corpora` or `validation_sets`, or the same from the arguments."""

    tables: list[Table]
    regions: Any = None
    extra_regions: Any = None
    name: str | None = None
    mix: Mapping[str, float] | None = None
    ratio: float = 1.0

    def own_validation(self) -> Self | None:
        """The validation splits of those tables for which no split was named."""
        tables = [table for table in self.tables if table.split is None and splits_called("validation", table.splits)]
        return replace(self, tables=[table.changed(role="validation") for table in tables]) if tables else None


@dataclass
class SplitPlan:
    """What to train on and what to validate on.

    Args:
        by_appearance: `fraction` goes by the order of the rows, and not by the photos, as it did for some stored runs.
    """

    corpora: list[DataSet]
    validation: list[DataSet] = field(default_factory=list)
    fraction: float | None = None
    allow_overlap: bool = False
    by_appearance: bool = False

    @classmethod
    def of(
        cls,
        train: TableSource | None,
        validation: TableSource | None = None,
        *,
        train_split: str | None = None,
        validation_split: str | None = None,
        validation_fraction: float | None = None,
        allow_overlap: bool = False,
        by_appearance: bool = False,
        ignore_splits: bool = False,
        corpora: Iterable[Mapping[str, object]] | None = None,
        validation_sets: Iterable[Mapping[str, object]] | None = None,
        **shared: object,
    ) -> Self:
        """An argument beats the recipe's list. `shared` are the fields of an entry that apply unless it has them."""

        def data_set(role: Role, table: TableSource, **entry: Any) -> DataSet:
            split, columns, *reading = (entry.pop(n, None) for n in ("split", "columns", "encoding", "list_separator"))
            tables = as_tables(table, split, columns, role, *reading)
            return DataSet([table.whole() for table in tables] if ignore_splits else tables, **entry)

        if validation is None and validation_split is not None:
            validation = train
        if train is not None:
            corpora = [{"table": train, "split": train_split}]
        if validation is not None:
            validation_sets = [{"table": validation, "split": validation_split}]
        parts = [data_set("train", **(shared | dict(entry))) for entry in corpora or ()]  # type: ignore[arg-type]
        held_out = [data_set("validation", **(shared | dict(entry))) for entry in validation_sets or ()]  # type: ignore[arg-type]
        if not parts:
            raise UserError("Give a table to train on with --train, or a recipe that lists `corpora`.")
        if held_out and validation_fraction is not None:
            raise UserError("Give --validation or --validation-fraction, not both.")
        if not (held_out or ignore_splits) and validation_fraction is None:
            held_out = list(filter(None, map(DataSet.own_validation, parts)))
        return cls(parts, held_out, validation_fraction, allow_overlap, by_appearance)

    @property
    def has_validation(self) -> bool:
        return bool(self.validation) or self.fraction is not None

    def divide(self, parts: Sequence[Examples]) -> tuple[list[Examples], list[Examples]]:
        """The examples to train and to validate on, given those of each corpus and then of each validation set."""
        corpora, validation = list(parts[: len(self.corpora)]), list(parts[len(self.corpora) :])
        if self.fraction is None:
            if validation and not self.allow_overlap:
                corpora = _without_stray_copies(corpora, validation)
            return corpora, validation
        ids = _by_appearance(corpora) if self.by_appearance else same_photos(corpora)
        photos = [its_ids[corpus.photos] for its_ids, corpus in zip(ids, corpora, strict=True)]
        masks = photos_aside(photos, self.fraction, by_appearance=self.by_appearance)
        kept, aside = zip(*map(Examples.split_at, corpora, masks), strict=True)
        return list(kept), list(aside)

    @contextmanager
    def open_photos(
        self, name: str, columns: Sequence[Column], images: Photos | None
    ) -> Iterator[tuple[Examples, Examples, PhotoReaders]]:
        """For work on the photos themselves: the examples to train and to validate on, and their photos."""
        if not self.has_validation:
            raise UserError("Give --validation, --validation-split or --validation-fraction, or a `split` column.")
        data_sets = [*self.corpora, *self.validation]
        parts = [Examples.read(name, data.tables, columns) for data in data_sets]
        with named_photos(parts, [table for data in data_sets for table in data.tables], columns, images) as photos:
            readers = dict(iter(photos))
            seen = {key: found for key, read in readers.items() if (found := _hash_and_thumbnail(key, read))}
            parts = [without_photos(part, readers.keys() - seen.keys()) for part in photos.parts]
            for part in parts:
                hashes, thumbnails = zip(*map(seen.__getitem__, part.keys.to_pylist()), strict=True)
                part.photo_hashes = np.array(hashes, np.uint64)
                part.thumbnails = pa.chunked_array([thumbnails], pa.large_binary()), np.arange(len(hashes))
            (train,), (validation,) = self.divide(parts)
            yield train, validation, {key: readers[key] for key in seen}


def require_apart(corpora: Sequence[Examples], validation: Sequence[Examples]) -> None:
    """Refuse validation photos that are trained on, under whatever name."""
    _require_apart(validation, same_photos([*corpora, *validation]))


def _require_apart(validation: Sequence[Examples], ids: Sequence[np.ndarray], tolerated: float = 0) -> None:
    """`ids` are of the corpora's photos, and then of the validation sets'."""
    count = len(ids) - len(validation)
    for examples, own in zip(validation, ids[count:], strict=True):
        if len(shared := np.flatnonzero(np.isin(own, np.concatenate(ids[:count])))) > tolerated * len(own):
            raise UserError(
                f"{examples.where_photo(shared[0])}: {len(shared)} of the {len(examples.keys)} validation photos, such "
                f"as '{examples.keys[shared[0]]}', are also in the training data, themselves or as copies. The score "
                f"would reward remembering them. Split by photo, as --validation-fraction does, or add --allow-overlap "
                f"(in Python, allow_overlap=True)."
            )


def _without_stray_copies(corpora: Sequence[Examples], validation: Sequence[Examples]) -> list[Examples]:
    """A few copies that were saved again are no fault of whoever split the table, so training does without them."""
    ids = same_photos([*corpora, *validation])
    _require_apart(validation, ids, STRAY_SHARE)
    _require_apart(validation, [part.photo_hashes for part in (*corpora, *validation)])
    held_out, kept = np.concatenate(ids[len(corpora) :]), []
    for corpus, own in zip(corpora, ids, strict=False):
        if (is_copy := np.isin(own, held_out)[corpus.photos].any(1)).all():
            require_apart([corpus], validation)
        if is_copy.any():
            rows = corpus.describe_rows(np.flatnonzero(is_copy), 8)
            logger.warning("Left out of training, since their photos are copies of validation photos: %s.", rows)
        kept.append(corpus.select(np.flatnonzero(~is_copy)) if is_copy.any() else corpus)
    return kept


def _by_appearance(corpora: Sequence[Examples]) -> list[np.ndarray]:
    numbers = pa.concat_arrays([corpus.keys for corpus in corpora]).dictionary_encode().indices.to_numpy()
    return np.split(numbers, np.cumsum([len(corpus.keys) for corpus in corpora])[:-1])


def _hash_and_thumbnail(key: str, read: Callable[[], bytes]) -> tuple[int, bytes] | None:
    try:
        content = read()
        return xxhash.xxh3_64_intdigest(content), traits_of(content).thumbnail
    except UnreadablePhoto:  # the work on it says why
        return xxhash.xxh3_64_intdigest(content), b""
    except OSError as error:
        logger.warning("Skipped %s: %s", key, error)
        return None
