"""A checked table of examples, tied to the regions of its photos."""

import json
import logging
from collections import UserDict
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..processing.regions import Regions
from .combined import append_regions, require_same_features
from .holdout import held_out_photos
from .store import RegionSource

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Example(UserDict[str, Any]):
    """One row. It leads collators back to its table and, not being a `dict`, keeps its columns under `Trainer`."""

    def __init__(self, examples: "Examples", index: int) -> None:
        super().__init__(examples.rows([index])[0])
        self.examples, self.index = examples, index


class Examples:
    """A task's examples: a map-style dataset for `Trainer`, made by `load_examples`."""

    def __init__(
        self, task: str, table: pa.Table, regions: RegionSource | None = None, extra: RegionSource | None = None
    ) -> None:
        self.task, self.table = task, table.combine_chunks()
        self._regions, self.extra = regions, extra
        self._memo: dict[Hashable, Any] = {}
        photos = pc.list_flatten(self.table["images"]) if "images" in table.column_names else self.table["image"]
        encoded = photos.combine_chunks().dictionary_encode()
        self.keys: pa.Array = encoded.dictionary  # each photo once
        self.photos = encoded.indices.to_numpy().reshape(len(table), -1)  # N,photos of an example: places in `keys`

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int | slice) -> Any:
        """One row or, for a slice, a list of rows as a collator takes it."""
        places = range(len(self))[index]
        return Example(self, places) if isinstance(places, int) else [Example(self, place) for place in places]

    def __repr__(self) -> str:
        return f"Examples({self.task!r}, {len(self)} rows, {len(self.keys)} photos)"

    @property
    def regions(self) -> RegionSource:
        if self._regions is None:
            raise ValueError("These examples have no regions. Give a region store or the folder of photos.")
        return self._regions

    @property
    def num_classes(self) -> int | None:
        """How many classes the regions' probabilities cover, if they have any."""
        return self.regions.num_classes or (None if self.extra is None else self.extra.num_classes)

    def with_regions(self, regions: RegionSource, extra: RegionSource | None = None) -> Self:
        """The same rows, tied to regions. Every photo must be there."""
        if extra is not None:
            require_same_features(regions, extra)
        table = self.table
        if extra is None and self.keys[0].as_py() not in regions and self._extra_keys[0].as_py() in regions:
            # The rows know each photo under two keys, and this is the store of the second.
            table = self.with_column("image", pc.coalesce(table["extra_image"], table["image"])).table
        tied = type(self)(self.task, table, regions, extra)
        _ = tied.catalog
        return tied

    def with_column(self, name: str, values: pa.Array) -> Self:
        table = self.table.set_column(self.table.column_names.index(name), name, values)
        return type(self)(self.task, table, self._regions, self.extra)

    def select(self, indices: Any) -> Self:
        """The rows at these indices."""
        return type(self)(self.task, self.table.take(np.asarray(indices, dtype=np.int64)), self._regions, self.extra)

    def split_by_photo(self, fraction: float, seed: int = 0) -> tuple[Self, Self]:
        """The examples to train on and those set aside, with no photo in both."""
        return self.split_at(*held_out_photos([self], fraction, seed))

    def split_at(self, aside: np.ndarray) -> tuple[Self, Self]:
        """The same, given which of each example's photos are set aside."""
        kept, held_out = np.flatnonzero(~aside.any(1)), np.flatnonzero(aside.all(1))
        if not len(kept) or not len(held_out):
            raise ValueError(f"{self.where(0)} and on: there are too few photos to set some aside. Give --validation.")
        if lost := len(self) - len(kept) - len(held_out):
            logger.warning("Left out %d examples that pair a training photo with one set aside.", lost)
        return self.select(kept), self.select(held_out)

    def with_shuffled_photos(self, seed: int = 0) -> Self:
        """Every photo replaced by another: the control that shows how much a score owes to the photos."""
        if len(self.keys) < 2:
            raise ValueError("Shuffling needs at least two photos.")
        cycle = np.random.default_rng(seed).permutation(len(self.keys))
        successor = np.empty_like(cycle)
        successor[cycle] = np.roll(cycle, 1)
        shuffled = type(self)(self.task, self.table, self._regions, self.extra)
        shuffled.keys, shuffled._extra_keys = self.keys.take(successor), self._extra_keys.take(successor)
        return shuffled

    @cached_property
    def targets_missing_at(self) -> int | None:
        """The first row that has no target."""
        place = pc.index(self.table["has_targets"], False).as_py()
        return None if place < 0 else place

    def rows(self, indices: Any) -> list[dict[str, Any]]:
        rows = self.table.take(np.asarray(indices, dtype=np.int64)).to_pylist()
        for index, row in zip(indices, rows, strict=True):
            row["id"] = int(index) if row["id"] is None else json.loads(row["id"])
        return rows

    def values(self, column: str, indices: Any = None) -> list[Any]:
        cells = self.table[column]
        return (cells if indices is None else cells.take(np.asarray(indices, dtype=np.int64))).to_pylist()

    def where(self, index: int) -> str:
        return f"{self.table['source'][int(index)].as_py()}, row {self.table['row'][int(index)].as_py()}"

    def memo(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Keeps what collators derive from the whole table, such as its tokens."""
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    @cached_property
    def _extra_keys(self) -> pa.Array:
        if "extra_image" not in self.table.column_names or self.photos.shape[1] > 1:
            return self.keys
        first_rows = np.unique(self.photos[:, 0], return_index=True)[1]
        return pc.coalesce(self.table["extra_image"].take(first_rows).combine_chunks(), self.keys)

    @cached_property
    def catalog(self) -> dict[str, np.ndarray]:
        """The store's description of each photo in `keys`, extra regions included."""
        catalog = self._look_up(self.keys, self.regions)
        if self.extra is not None:
            extra = self._look_up(self._extra_keys, self.extra)
            catalog["num_regions"] = catalog["num_regions"] + extra["num_regions"]
            catalog["has_class_probs"] = catalog["has_class_probs"] | extra["has_class_probs"]
            catalog["annotated"] = catalog["annotated"] & extra["annotated"]
        return catalog

    def _look_up(self, keys: pa.Array, source: RegionSource) -> dict[str, np.ndarray]:
        places = pc.index_in(keys, source.catalog["key"])
        if places.null_count:
            photo = pc.index(places.is_null(), True).as_py()
            key = keys[photo].as_py()
            raise ValueError(
                f"{self.where(self.first_row_of(photo))}: {source.name} has no image '{key}' ({places.null_count} of "
                f"the {len(keys)} photos are missing). {missing_image_advice(key, source)}"
            )
        found = source.catalog.drop_columns("key").take(places)
        return {name: found[name].to_numpy() for name in found.column_names}

    def first_row_of(self, photo: int) -> int:
        return int((self.photos == photo).any(1).argmax())

    def read_photos(self, photos: Sequence[int] | np.ndarray, class_probs: bool = False) -> list[Regions]:
        """The regions of these places in `keys`."""
        read = {}
        for photo in set(map(int, photos)):
            key = self.keys[photo].as_py()
            read[photo] = self.regions.read(key, class_probs)
            if self.extra is not None:
                read[photo] = append_regions(read[photo], self.extra.read(self._extra_keys[photo].as_py(), class_probs))
        return [read[int(photo)] for photo in photos]


def missing_image_advice(key: str, keys: Collection[str]) -> str:
    def essence(name: str) -> str:
        return PurePosixPath(name).stem.casefold().lstrip("0")

    if similar := next((known for known in keys if essence(known) == essence(key)), None):
        return f"Did you mean '{similar}'? A key is the photo's path inside its folder or archive, exactly as there."
    return f"Keys look like '{next(iter(keys), '')}'. Extract the missing photos, or remove their rows."
