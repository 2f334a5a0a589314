"""The original's image databases, read in place."""

import logging
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from tqdm.auto import tqdm

from ..data.store import CATALOG_SCHEMA, RegionSource
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import PathLike, read_json
from ..runtime.identity import digest
from ..tasks.referring import UNKNOWN_SIZE
from .databases import DATA_FILE, open_environment, read_value, stored_keys
from .region_records import (
    Record,
    Selection,
    decode_record,
    features_origin,
    is_annotated,
    record_regions,
    region_count,
)
from .text_db import is_text_database

logger = logging.getLogger(__name__)

KEY_LIST = "__keys__"
UNSELECTED = "all"


def is_image_database(path: PathLike) -> bool:
    """A folder of environments, or one of them."""
    return not is_text_database(path) and bool(_environments(Path(path)))


def _environments(folder: Path) -> list[Path]:
    if (folder / DATA_FILE).is_file():
        return [folder]
    return sorted(file.parent for pattern in ("feat_*", "all*") for file in folder.glob(f"{pattern}/{DATA_FILE}"))


def _variant(environment: Path) -> str:
    return environment.name.removeprefix("feat_").removesuffix("_compressed")


class ImageRecords:
    """The environment that best suits a selection. None asks for the regions that the database was written with."""

    def __init__(self, path: PathLike, selection: Selection | None) -> None:
        found = _environments(Path(path).absolute())
        preferred = [(selection or Selection()).name, UNSELECTED]
        suitable = [folder for variant in preferred for folder in found if _variant(folder) == variant]
        if not suitable and len(set(map(_variant, found))) > 1:
            raise UserError(f"{path} holds {', '.join(folder.name for folder in found)}. Name one of these folders.")
        self.folder = (suitable or found)[0]  # uncompressed sorts first, and reads faster
        variant = _variant(self.folder)
        self.selection = selection or (None if variant.startswith(("th", "numbb")) else Selection())
        self.counts_file = self.folder.with_name(
            f"nbb_{variant if self.selection is None else self.selection.name}.json"
        )
        first = next(self.keys(), None)
        if first is None:
            raise UserError(f"{self.folder} holds no images.")
        if selection and variant not in (selection.name, UNSELECTED) and not is_annotated(first):
            logger.warning(
                "%s has no %s regions; they are chosen from those of %s.", path, selection.name, self.folder.name
            )

    def keys(self) -> Iterator[str]:
        return (key for key in stored_keys(self.folder) if key != KEY_LIST)

    def where(self, key: str) -> str:
        return f"'{key}' in {self.folder}"

    def content(self, key: str) -> bytes:
        if (content := read_value(open_environment(self.folder), key)) is None:
            raise UserError(f"{self.folder} lacks '{key}', which {self.counts_file.name} lists. Copy both again.")
        return content

    def record(self, key: str) -> Record:
        return decode_record(self.content(key), self.where(key))


class ImageDatabase(RegionSource):
    """One of the original's image LMDBs as a read-only mapping from image key to `Regions`."""

    def __init__(self, path: PathLike, selection: Selection | None = None) -> None:
        self.name, self.path, self.selection = str(path), Path(path).absolute(), selection
        self.records = ImageRecords(path, selection)
        self._environment = open_environment(self.records.folder)  # keeps it open between reads
        first = self.records.record(next(self.records.keys()))
        self.feature_size = first["features"].shape[1]
        self.num_classes = first["soft_labels"].shape[1] if "soft_labels" in first else None
        self.extractor = features_origin(self.feature_size)

    def __reduce__(self) -> tuple[type, tuple[Path, Selection | None]]:
        return type(self), (self.path, self.selection)

    @cached_property
    def _counts(self) -> dict[str, int]:
        if self.records.counts_file.is_file():
            return read_json(self.records.counts_file)
        keys = tqdm(self.records.keys(), f"Counting the regions of {self.name}", unit="photo", delay=3)
        return {key: region_count(key, self.records.record(key), self.records.selection) for key in keys}

    def read_catalog(self) -> pa.Table:
        keys, size = list(self._counts), len(self._counts)
        sides = ([side] * size for side in UNKNOWN_SIZE)
        columns = [
            keys,
            *sides,
            list(self._counts.values()),
            list(map(is_annotated, keys)),
            [bool(self.num_classes)] * size,
        ]
        return pa.table(columns, schema=CATALOG_SCHEMA)

    def photo_digests(self, rows: np.ndarray) -> pa.Array:
        """They take a pass over the database, so they are kept until the system sees any change to its file."""
        file = (self.records.folder / DATA_FILE).stat()
        key = digest(file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns, self._counts)
        return self.cached_photo_digests(key, rows)

    def read_row(self, row: int, class_probs: bool = True) -> Regions:
        key = self.catalog["key"][row].as_py()
        return record_regions(self.records.record(key), self._counts[key], class_probs)
