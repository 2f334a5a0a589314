"""A checked table of examples tied to its photos' regions, its split by photo, and how a model was fed from it."""

import json
import logging
import os
from collections import UserDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

from ..model.configuration_uniter import UniterConfig
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import digest
from .digests import THUMBNAIL, as_thumbnails, cell_hashes, copy_groups, table_digest
from .keys import find_keys, find_places
from .sampling import mix
from .shards import cells_at, take_rows
from .store import RegionSource, append_regions, require_same_features
from .table_files import plain_name
from .tables import INPUT_IDS, SPLIT, TEXT, Column, Table

logger = logging.getLogger(__name__)

T = TypeVar("T")
E = TypeVar("E", bound="Examples")
Indices = Sequence[int] | np.ndarray

_TEXT_COLUMNS = (TEXT.name, INPUT_IDS.name)


class Example(UserDict[str, Any]):
    """One row. It leads collators back to its table and, not being a `dict`, keeps its columns under `Trainer`."""

    def __init__(self, examples: "Examples", index: int) -> None:
        super().__init__(examples.rows([index])[0])
        self.examples, self.index = examples, index


class Examples:
    """A task's examples: a map-style dataset for `Trainer`, made by `load_examples`.

    Args:
        task: The name of the task that they were read for.
        table: The parsed rows.
        regions: Where their photos' regions are.
        extra: A second source, whose regions follow those of `regions` in each photo.
    """

    def __init__(
        self, task: str, table: pa.Table, regions: RegionSource | None = None, extra: RegionSource | None = None
    ) -> None:
        self.task, self.table = task, table
        self._regions, self.extra = regions, extra
        self._memo: dict[Hashable, Any] = {}
        self._taken_from: tuple[dict[Hashable, Any], np.ndarray] | None = None

    @classmethod
    def read(cls, task: str, tables: Sequence[Table], columns: Sequence[Column]) -> Self:
        """The tables' rows, united and still without regions."""
        return cls(task, pa.concat_tables(table.read(columns) for table in tables))

    @classmethod
    def united(cls, parts: Sequence[Self]) -> Self:
        return cls(parts[0].task, pa.concat_tables(part.table for part in parts))

    @property
    def reading(self) -> dict[str, Any]:
        """How the first table was read: its `columns`, `list_separator` and `class_names`."""
        return json.loads((self.table.schema.metadata or {}).get(b"reading", "{}"))

    def class_names(self, column: str) -> list[str] | None:
        """The names of a dataset's `ClassLabel` column, in the dataset's order."""
        return self.reading.get("class_names", {}).get(column)

    @cached_property
    def _encoded(self) -> tuple[pa.Array, np.ndarray]:
        has_pairs = "images" in self.table.column_names
        encoded = (pc.list_flatten(self.table["images"]) if has_pairs else self.table["image"]).dictionary_encode()
        if not len(self):
            return pa.array([], pa.string()), np.empty((0, 1 + has_pairs), np.int32)
        places = np.concatenate([chunk.indices for chunk in encoded.chunks])
        return encoded.chunk(0).dictionary, places.reshape(len(self), -1)

    @property
    def keys(self) -> pa.Array:
        """Each photo once."""
        return self._encoded[0]

    @property
    def photos(self) -> np.ndarray:
        """N,photos of an example: places in `keys`."""
        return self._encoded[1]

    @cached_property
    def photo_hashes(self) -> np.ndarray:
        """A number for each of `keys`, which exact copies share. Without regions, it is of the key alone."""
        if self._regions is None:
            return cell_hashes(pa.chunked_array([self.keys]))
        return self._regions.photo_hashes(self.catalog["row"])

    @cached_property
    def thumbnails(self) -> tuple[pa.ChunkedArray, np.ndarray]:
        """Those of the store, which stay on disk, and the place among them of each of `keys`."""
        if self._regions is None:
            return pa.chunked_array([[b""]], pa.large_binary()), np.zeros(len(self.keys), np.int64)
        return self._regions.thumbnails(), self.catalog["row"]

    def __len__(self) -> int:
        return len(self.table)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        """One row or, for a slice, a list of rows as a collator takes it."""
        places = range(len(self))[index]
        return Example(self, places) if isinstance(places, int) else [Example(self, place) for place in places]

    def __repr__(self) -> str:
        return f"Examples({self.task!r}, {len(self)} rows, {len(self.keys)} photos)"

    @property
    def regions(self) -> RegionSource:
        if self._regions is None:
            raise UserError("These examples have no regions. Give a region store or the folder of photos.")
        return self._regions

    @property
    def num_classes(self) -> int | None:
        """How many classes the regions' probabilities cover, if they have any."""
        return self.regions.num_classes or (None if self.extra is None else self.extra.num_classes)

    def with_regions(
        self, regions: RegionSource | None, extra: RegionSource | None = None, as_written: bool = False
    ) -> Self:
        """The same rows, tied to regions if there are any. Every photo must be there.

        Names that are still `as_written` in their table are refused where a file shows that they mean another photo.
        """
        if regions is None:
            return self
        if extra is not None:
            require_same_features(regions, extra)
        tied = type(self)(self.task, self.table, regions, extra)
        tied._encoded = self._encoded
        known = regions.catalog["key"]
        if pc.index(known, self.keys[0]).as_py() < 0 <= pc.index(known, self._extra_keys[0]).as_py() and extra is None:
            # The rows know each photo under two keys, and this is the store of the second.
            tied = tied.with_column("image", pc.coalesce(self.table["extra_image"], self.table["image"]))
        keys = find_keys(tied.keys, regions if as_written else known, tied.where_photo, regions.name, self.folders)
        tied = tied.with_keys(keys)
        _ = tied.catalog
        return tied

    def with_keys(self, keys: pa.Array) -> Self:
        """The same rows, with these in place of `keys`."""
        if keys.equals(self.keys):
            return self
        cells = keys.take(self.photos.ravel())
        if "images" not in self.table.column_names:
            return self.with_column("image", cells)
        pairs = pa.FixedSizeListArray.from_arrays(cells, self.photos.shape[1])
        return self.with_column("images", pairs.cast(self.table["images"].type))

    def with_column(self, name: str, values: pa.Array) -> Self:
        table = self.table.set_column(self.table.column_names.index(name), name, values)
        return type(self)(self.task, table, self._regions, self.extra)

    def select(self, indices: Indices) -> Self:
        """The rows at these indices."""
        indices = np.asarray(indices, dtype=np.int32)
        part = type(self)(self.task, take_rows(self.table, indices), self._regions, self.extra)
        part._taken_from = (self._memo, indices)
        return part

    def split_by_photo(self, fraction: float, seed: int = 0) -> tuple[Self, Self]:
        """The examples to train on and those set aside, with no photo, or copy of one, in both."""
        return set_aside([self], fraction, seed)[0]

    def with_shuffled_photos(self, seed: int = 0) -> Self:
        """Every photo replaced by another: the control that shows how much a score owes to the photos."""
        if len(self.keys) < 2:
            raise UserError("Shuffling needs at least two photos.")
        cycle = np.random.default_rng(seed).permutation(len(self.keys))
        successor = np.empty_like(cycle)
        successor[cycle] = np.roll(cycle, 1)
        shuffled = type(self)(self.task, self.table, self._regions, self.extra)
        shuffled._encoded = (self.keys.take(successor), self.photos)
        shuffled._extra_keys = self._extra_keys.take(successor)
        return shuffled

    @cached_property
    def targets_missing_at(self) -> int | None:
        """The first row that has no target."""
        place = pc.index(self.table["has_targets"], False).as_py()
        return None if place < 0 else place

    def rows(self, indices: Indices) -> list[dict[str, Any]]:
        columns = [cells_at(column, indices) for column in self.table.columns]
        rows = [dict(zip(self.table.column_names, cells, strict=True)) for cells in zip(*columns, strict=True)]
        for index, row in zip(indices, rows, strict=True):
            row["id"] = int(index) if row["id"] is None else json.loads(row["id"])
        return rows

    def values(self, column: str, indices: Indices | None = None) -> list[Any]:
        return self.table[column].to_pylist() if indices is None else cells_at(self.table[column], indices)

    def is_empty(self, column: str) -> bool:
        return column not in self.table.column_names or self.table[column].null_count == len(self)

    def each(self, column: str) -> Iterator[Any]:
        """The column's values, without holding them all."""
        for batch in self.table.select([column]).to_batches(10_000):
            yield from batch[column].to_pylist()

    @property
    def folders(self) -> set[Path]:
        """Where the tables' paths may start: the working folder, and their own."""
        sources = {name for chunk in self.table["source"].chunks for name in chunk.dictionary.to_pylist()}
        return {Path(), *(Path(name).parent for name in sources if os.path.isfile(name))}

    def where(self, index: int) -> str:
        return f"{self.table['source'][int(index)].as_py()}, row {self.table['row'][int(index)].as_py()}"

    def where_photo(self, photo: int) -> str:
        return self.where(int((self.photos == photo).any(1).argmax()))

    def describe_rows(self, indices: np.ndarray, most: int = 64) -> str:
        rows: dict[str, list[str]] = defaultdict(list)
        for index in sorted(set(indices.tolist()))[:most]:
            rows[self.table["source"][index].as_py()].append(str(self.table["row"][index].as_py()))
        named = "; ".join(f"{source}, rows {', '.join(numbers)}" for source, numbers in rows.items())
        return named + (f" and {len(indices) - most} more" if len(indices) > most else "")

    def memo(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Keeps what collators derive from the whole table, such as its tokens."""
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def row_memo(self, key: Hashable, compute: Callable[[], pa.ChunkedArray]) -> pa.ChunkedArray:
        """The same for a value of each row, which a selection takes from the table that it was made from."""
        if self._taken_from is None or key not in self._taken_from[0]:
            return self.memo(key, compute)
        known, indices = self._taken_from
        return self.memo(key, lambda: take_rows(pa.table([known[key]], ["cells"]), indices)[0])

    def digest(self) -> str:
        """Changes with the rows or their regions, but not when files move or a store gains other photos."""
        return self.memo("digest", self._digest)

    def _digest(self) -> str:
        sources = [(self.regions, "row"), *([] if self.extra is None else [(self.extra, "extra_row")])]
        contents = [source.content_hashes()[self.catalog[rows]] for source, rows in sources]
        cells = table_digest(self.table.drop_columns(["row", "source"]))
        origin = sorted((self.regions.extractor or {}).items())
        return digest(cells, origin, self.catalog["num_regions"], *contents)

    @cached_property
    def _extra_keys(self) -> pa.Array:
        if self.is_empty("extra_image") or self.photos.shape[1] > 1:
            return self.keys
        first_rows = np.unique(self.photos[:, 0], return_index=True)[1]
        return pc.coalesce(self.table["extra_image"].take(first_rows).combine_chunks(), self.keys)

    @cached_property
    def catalog(self) -> dict[str, np.ndarray]:
        """The store's description of each photo in `keys`, extra regions included."""
        catalog = self._look_up(self.keys, self.regions)
        if self.extra is not None:
            extra = self._look_up(self._extra_keys, self.extra)
            catalog["extra_row"] = extra["row"]
            catalog["num_regions"] = catalog["num_regions"] + extra["num_regions"]
            catalog["has_class_probs"] = catalog["has_class_probs"] | extra["has_class_probs"]
            catalog["annotated"] = catalog["annotated"] & extra["annotated"]
        return catalog

    def _look_up(self, keys: pa.Array, source: RegionSource) -> dict[str, np.ndarray]:
        places = find_places(keys, source.catalog["key"], self.where_photo, source.name)
        found = source.catalog.drop_columns("key").take(places)
        return {name: found[name].to_numpy() for name in found.column_names} | {"row": places.to_numpy()}

    def read_photos(self, photos: Indices, class_probs: bool = False) -> list[Regions]:
        """The regions of these places in `keys`."""
        read, catalog = {}, self.catalog
        for photo in set(map(int, photos)):
            read[photo] = self.regions.read_row(int(catalog["row"][photo]), class_probs)
            if self.extra is not None:
                more = self.extra.read_row(int(catalog["extra_row"][photo]), class_probs)
                read[photo] = append_regions(read[photo], more)
        return [read[int(photo)] for photo in photos]


def set_aside(corpora: Sequence[E], fraction: float, seed: int = 0, by_appearance: bool = False) -> list[tuple[E, E]]:
    """For each corpus, the examples to train on and those set aside.

    The choice follows from the photos' content alone, so copies share a side and the order of rows does not matter.
    Runs of format 1 chose `by_appearance`: among photos numbered as the tables first name them.
    """
    if not 0 < fraction < 1:
        raise UserError(f"The share of photos to set aside must be between 0 and 1, not {fraction}.")
    if by_appearance:
        numbers = pa.concat_arrays([corpus.keys for corpus in corpora]).dictionary_encode().indices.to_numpy()
        if corpora[0].photos.shape[1] == 1:
            numbers = np.random.default_rng(seed).permutation(numbers.max() + 1)[numbers]
    else:
        numbers = np.unique(mix(np.concatenate(same_photos(corpora)), seed), return_inverse=True)[1]
    photos = [own[corpus.photos] for own, corpus in zip(_by_part(numbers, corpora), corpora, strict=True)]
    is_aside, sides = _choose(np.concatenate(photos), int(numbers.max()) + 1, fraction, seed), []
    for corpus, own in zip(corpora, photos, strict=True):
        kept, aside = np.flatnonzero(~is_aside[own].any(1)), np.flatnonzero(is_aside[own].all(1))
        if not len(kept) or not len(aside):
            raise UserError(f"{corpus.where(0)} and on: there are too few photos to set some aside. Give --validation.")
        if lost := len(corpus) - len(kept) - len(aside):
            logger.warning("Left out %d examples that pair a training photo with one set aside.", lost)
        sides.append((corpus.select(kept), corpus.select(aside)))
    return sides


def _choose(photos: np.ndarray, count: int, fraction: float, seed: int) -> np.ndarray:
    """A mask over `count` photos. `photos` has each example's; linked ones stay together unless they are too many."""
    wanted = min(max(round(fraction * count), 2 if photos.shape[1] > 1 else 1), count - 1)
    if photos.shape[1] == 1:  # no links, so no graph of millions
        return np.arange(count) < wanted
    links = csr_array((np.ones(len(photos)), (photos[:, 0], photos[:, -1])), shape=(count, count))
    groups, group_of_photo = connected_components(links, directed=False)
    turn = np.random.default_rng(seed).permutation(groups)[group_of_photo]
    # Within a group, linked photos come close together, so that a cut through it separates few examples.
    order = np.lexsort((np.argsort(reverse_cuthill_mckee(links)), turn))
    last = turn[order[wanted - 1]]
    for size in (int((turn <= last).sum()), int((turn < last).sum())):  # the nearest cuts between groups
        if wanted / 2 <= size <= min(2 * wanted, count - 1):
            wanted = size
            break
    return np.isin(np.arange(count), order[:wanted])


def same_photos(parts: Sequence[Examples]) -> list[np.ndarray]:
    """Each part's `photo_hashes`, with one number also for the copies that were saved again or resized."""
    columns, rows = zip(*(part.thumbnails for part in parts), strict=True)
    starts = np.cumsum([0, *map(len, columns)])
    places = np.concatenate([own + start for own, start in zip(rows, starts, strict=False)])
    table = pa.table({"thumbnail": pa.chunked_array([chunk for column in columns for chunk in column.chunks])})
    hashes = np.concatenate([part.photo_hashes for part in parts])
    is_known = pc.binary_length(table[0]).fill_null(0).to_numpy()[places] == THUMBNAIL.itemsize
    distinct, first = np.unique(hashes[is_known], return_index=True)
    order = places[is_known][first].argsort()  # as they lie on disk
    ordered = places[is_known][first][order]

    def read(wanted: np.ndarray) -> np.ndarray:
        once, repeats = np.unique(ordered[wanted], return_inverse=True)
        return as_thumbnails(take_rows(table, once)[0].to_pylist())[repeats]

    if len(distinct):
        groups = copy_groups(len(distinct), read)[order.argsort()]
        least = distinct[np.unique(groups, return_index=True)[1]][groups]  # whatever the order of the rows
        found = distinct.searchsorted(hashes).clip(max=len(distinct) - 1)
        hashes = np.where(distinct[found] == hashes, least[found], hashes)
    return _by_part(hashes, parts)


def _by_part(of_keys: np.ndarray, parts: Sequence[Examples]) -> list[np.ndarray]:
    return np.split(of_keys, np.cumsum([len(part.keys) for part in parts])[:-1])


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
