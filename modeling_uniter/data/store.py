"""Reading region stores. docs/formats.md describes the files. PyTorch is imported only once `Regions` are read."""

from __future__ import annotations

import re
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..runtime.errors import UserError
from ..runtime.files import PathLike, digest, read_json
from .digests import DIGITS, Traits, cell_hashes, copy_digest, regions_digest, stored_digest
from .photos import PhotoSources
from .shards import Manifest, Shard, cached, damaged, read_listing

if TYPE_CHECKING:
    from ..processing.extractor_base import Settings
    from ..processing.regions import Regions

FORMAT = "uniter-regions"
MANIFEST, STATE, INFO = "manifest.json", "state.json", "dataset_info.json"
SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "width": pa.int32(),
        "height": pa.int32(),
        "num_regions": pa.int32(),
        "annotated": pa.bool_(),
        "fingerprint": pa.string(),
        "features": pa.large_binary(),
        "boxes": pa.large_binary(),
        "class_probs": pa.large_binary(),
        "scores": pa.large_binary(),
        "positions": pa.large_binary(),
        "objects": pa.list_(pa.string()),
        "attributes": pa.list_(pa.string()),
        "thumbnail": pa.large_binary(),
        "taken": pa.string(),
    }
)
_SINCE_FORMAT_2 = ("thumbnail", "taken")
ARRAY_TYPES = {"features": "<f2", "boxes": "<f4", "class_probs": "<f2", "scores": "<f4", "positions": "<f4"}
_DESCRIPTION = ["key", "width", "height", "num_regions", "annotated"]
CATALOG_SCHEMA = pa.schema([*map(SCHEMA.field, _DESCRIPTION), pa.field("has_class_probs", pa.bool_())])
_IMPORTED = (None, {"name": "bottom-up", "preset": "uniter"})  # the extractors that an import can record


class RegionSource(Mapping[str, "Regions"]):
    """A read-only mapping from image key to `Regions` that can also describe its photos without reading them."""

    name: str
    extractor: Settings | None
    feature_size: int
    num_classes: int | None
    class_names: list[str] | None = None
    without_photos = False  # it has only boxes and their names, so its features have the width 0

    @cached_property
    def catalog(self) -> pa.Table:
        """One row for each photo, with the columns of `CATALOG_SCHEMA`."""
        return self.read_catalog()

    @abstractmethod
    def read_catalog(self) -> pa.Table: ...

    @abstractmethod
    def read_row(self, row: int, class_probs: bool = True) -> Regions:
        """The regions of a row of the catalog. Training reads so, since a dictionary of millions of keys is large."""

    def read(self, key: str, class_probs: bool = True) -> Regions:
        """One photo's regions. Class probabilities are nearly half of the bytes, so they can be left unread."""
        return self.read_row(self.row_of(key), class_probs)

    def content_hashes(self) -> np.ndarray:
        """For each row, a number that changes when its regions do, where that is known without reading them."""
        return np.zeros(len(self), np.uint64)

    def photo_digests(self, rows: np.ndarray) -> pa.Array:
        """For these rows, a digest that every copy of a photo shares: of its file where known, else of its regions."""
        return pa.array([stored_digest(self.read_row(row, False)) for row in rows.tolist()], pa.string())

    def cached_photo_digests(self, identity: str, rows: np.ndarray) -> pa.Array:
        """Those of the regions, for a source too large to read at every start. `identity` changes when it does."""

        def read_all() -> list[pa.RecordBatch]:
            return [pa.record_batch([RegionSource.photo_digests(self, np.arange(len(self)))], ["photo"])]

        return cached(identity, read_all, pa.schema({"photo": pa.string()}))["photo"].take(rows).combine_chunks()

    def photo_hashes(self, rows: np.ndarray) -> np.ndarray:
        """`photo_digests` as 64-bit numbers."""
        return cell_hashes(pa.chunked_array([self.photo_digests(rows)]))

    def thumbnails(self) -> pa.ChunkedArray:
        """For each row, that of its photo. It is null or empty where the regions did not come with a file."""
        return pa.chunked_array([pa.nulls(len(self), pa.large_binary())])

    def traits(self, key: str) -> Traits:
        return Traits()

    def parts(self) -> list[RegionSource]:
        """The stores, databases and dictionaries that it is made of."""
        return [self]

    def is_annotated(self, key: str) -> bool:
        return self.catalog["annotated"][self.row_of(key)].as_py()

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self.catalog["key"].to_pylist())}

    def row_of(self, key: str) -> int:
        if key not in self._rows:
            raise KeyError(f"{self.name} has no image {key!r}")
        return self._rows[key]

    def __getitem__(self, key: str) -> Regions:
        return self.read(key)

    def __contains__(self, key: object) -> bool:
        return key in self._rows

    def __iter__(self) -> Iterator[str]:
        for batch in self.catalog.select(["key"]).to_batches(10_000):
            yield from batch["key"].to_pylist()

    def __len__(self) -> int:
        return len(self.catalog)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class RegionStore(RegionSource):
    """A folder written by `uniter extract`, memory-mapped, as a read-only mapping from image key to `Regions`.

    Args:
        path: The folder, or the `owner/name` of a store on the Hub, which is then downloaded.
    """

    def __init__(self, path: PathLike) -> None:
        folder = _download(path) if isinstance(path, str) and _is_repository(path) else Path(path)
        self.path, self.name = folder.absolute(), str(path)
        manifest = read_manifest(folder)
        self.extractor, self.feature_size = manifest["extractor"], manifest["feature_size"]
        self.num_classes, self.class_names = manifest["num_classes"], manifest["class_names"]
        self.without_photos = bool(manifest.get("without_photos"))
        self.shards = [Shard.listed(self.path, name, manifest) for name in shard_names(self.path)]
        for shard in self.shards:
            if not all(field in shard.table.schema for field in SCHEMA if field.name not in _SINCE_FORMAT_2):
                raise damaged(shard.path, "it lacks a store's columns")
        tables = [SCHEMA.empty_table(), *(shard.table for shard in self.shards)]
        self.table = pa.concat_tables(tables, promote_options="default")
        batches = [(shard, batch) for shard in self.shards for batch in shard.table.to_batches()]
        self._part = cache(lambda place: _Part(*batches[place]))
        self._starts = [0, *accumulate(len(batch) for _, batch in batches)]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return type(self), (self.path,)  # loader workers map the files again instead of copying them

    @cached_property
    def photo_sources(self) -> PhotoSources:
        return PhotoSources(self.path)

    def read_catalog(self) -> pa.Table:
        catalog = self.table.select(_DESCRIPTION)
        return catalog.append_column("has_class_probs", self.table["class_probs"].is_valid())

    def _made_from(self) -> pa.ChunkedArray:
        """A row's `fingerprint` starts with a digest of what it was made from, and ends with that of its photo."""
        return pc.utf8_slice_codeunits(self.table["fingerprint"], 0, DIGITS)

    def fingerprints(self) -> dict[str, str]:
        """For each key, a value that changes when its photo or its boxes do."""
        return dict(zip(self, self._made_from().to_pylist(), strict=True))

    def content_hashes(self) -> np.ndarray:
        return cell_hashes(self._made_from())

    def photo_digests(self, rows: np.ndarray) -> pa.Array:
        fingerprints = self.table["fingerprint"].take(rows).combine_chunks()
        if self.extractor in _IMPORTED and pc.min(pc.binary_length(fingerprints)).as_py() == DIGITS:
            # An import may have left one fingerprint for a whole database.
            return self.cached_photo_digests(digest([shard.path.name for shard in self.shards], len(self)), rows)
        return pc.utf8_slice_codeunits(fingerprints, -DIGITS)

    def thumbnails(self) -> pa.ChunkedArray:
        return self.table["thumbnail"]

    def traits(self, key: str) -> Traits:
        thumbnail, taken = (self.table[name][self.row_of(key)].as_py() for name in Traits._fields)
        return Traits(thumbnail or b"", taken)

    def photo_of(self, key: str) -> str:
        """One of `photo_digests`, for a store that we filled."""
        return self.table["fingerprint"][self.row_of(key)].as_py()[-DIGITS:]

    def photos(self) -> dict[str, str]:
        """`photo_of` each key."""
        return dict(zip(self, pc.utf8_slice_codeunits(self.table["fingerprint"], -DIGITS).to_pylist(), strict=True))

    def knows_file(self, key: str) -> bool:
        """Whether `photo_of` the key is the digest of a file, and not of regions that came without one."""
        fingerprint, regions = self.table["fingerprint"][self.row_of(key)].as_py(), self.read(key, False)
        is_mixed_with_boxes = len(fingerprint) == DIGITS and self.is_annotated(key)
        return not (is_mixed_with_boxes or fingerprint.endswith((stored_digest(regions), copy_digest(regions))))

    def read_row(self, row: int, class_probs: bool = True) -> Regions:
        import torch

        from ..processing.regions import Regions

        part, row = self._part_of(row)
        names = [name for name in ARRAY_TYPES if class_probs or name != "class_probs"]
        found = {name: torch.from_numpy(values.copy()) for name, values in part.arrays(row, names).items()}
        return Regions(
            found.get("features", torch.empty(part.counts[row], 0, dtype=torch.half)),
            found.get("boxes", torch.empty(0, 4)),
            part.sizes[row].tolist(),
            found.get("class_probs"),
            found["scores"][:, 0] if "scores" in found else None,
            self.extractor,
            found.get("positions"),
            *(part.batch[name][row].as_py() for name in ("objects", "attributes")),
        )

    def model_inputs(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """What `pad_regions` gives for these rows, with `region_boxes`, but in the precision that is stored."""
        places = list(map(self._part_of, rows.tolist()))
        counts = np.array([part.counts[row] for part, row in places])
        widths = {"features": self.feature_size, "class_probs": self.num_classes or 0, "boxes": 4, "positions": 7}
        padded = {name: np.zeros((len(rows), counts.max(), size), ARRAY_TYPES[name]) for name, size in widths.items()}
        for place, (part, row) in enumerate(places):
            for name, values in part.arrays(row, padded).items():
                padded[name][place, : len(values)] = values
        corners = padded["boxes"] / np.tile([part.sizes[row] for part, row in places], 2)[:, None].astype(np.float32)
        sides = corners[..., 2:] - corners[..., :2]
        derived = np.concatenate([corners, sides, sides.prod(2, keepdims=True)], 2)
        return {
            "region_features": padded["features"],
            "region_classes": padded["class_probs"],
            "region_boxes": padded["boxes"],
            "region_positions": np.where(padded["positions"].any((1, 2), keepdims=True), padded["positions"], derived),
            "region_mask": (np.arange(counts.max()) < counts[:, None]).astype(np.int64),
        }

    def _part_of(self, row: int) -> tuple[_Part, int]:
        place = bisect_right(self._starts, row) - 1
        return self._part(place), row - self._starts[place]


class _Part:
    """One batch of a shard. Arrow's own access to a cell would take longer than reading it."""

    def __init__(self, shard: Shard, batch: pa.RecordBatch) -> None:
        self.shard, self.batch, self.counts = shard, batch, batch["num_regions"].to_numpy()
        self.sizes = np.stack([batch["width"].to_numpy(), batch["height"].to_numpy()], 1)
        self._buffers = {name: batch[name].buffers() for name in ARRAY_TYPES}
        outline = [buffer for buffers in self._buffers.values() for buffer in buffers[:2]]
        shard.check([shard.header_of(batch), *outline, *batch["objects"].buffers(), *batch["attributes"].buffers()])

    def arrays(self, row: int, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Those that the photo has, with a row for each region. They lie in the file."""
        cells = {}
        for name in names:
            _, offsets, content = self._buffers[name]
            start, end = np.frombuffer(offsets, np.int64, 2, 8 * row).tolist()
            if end > start:
                cells[name] = content.slice(start, end - start)
        self.shard.check(cells.values())
        return {name: np.frombuffer(cells[name], ARRAY_TYPES[name]).reshape(self.counts[row], -1) for name in cells}


def _is_repository(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).exists()


def _download(name: str) -> Path:
    from ..processing.model_names import hub_snapshot

    def wanted(files: list[str]) -> list[str]:  # and not gigabytes of some other dataset
        return [file for file in files if MANIFEST in files and re.fullmatch(r"[^/]*\.json|regions-.*\.arrow", file)]

    try:
        return hub_snapshot(name, wanted, repo_type="dataset")
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{name} is not a region store. {error}") from error


def read_manifest(folder: Path) -> Manifest:
    fields = {"extractor": dict | None, "feature_size": int, "num_classes": int | None, "class_names": list | None}
    return read_listing(folder / MANIFEST, FORMAT, "a region store", "uniter extract PHOTOS --output-dir", fields)


def shard_names(folder: Path) -> list[str]:
    if not (folder / STATE).exists():  # the manifest's checksums name the shards too
        names = [Path(name).name for name in read_manifest(folder)["checksums"]]
        if not names and any(folder.glob("regions-*.arrow")):
            raise UserError(f"{folder} is truncated: it has shards, but no {STATE} to list them. Copy it again.")
        return names
    try:
        return [Path(entry["filename"]).name for entry in read_json(folder / STATE)["_data_files"]]
    except (KeyError, TypeError) as error:
        raise damaged(folder / STATE, "it does not list the shards") from error


def store_files(folder: Path) -> list[str]:
    """What a copy of the store needs. The manifest, which marks a store, comes last."""
    return [*shard_names(folder), *(name for name in (INFO, STATE) if (folder / name).exists()), MANIFEST]


def require_same_features(first: RegionSource, second: RegionSource) -> None:
    from ..processing.extractor_base import require_same_extractor

    if first.without_photos or second.without_photos:
        return
    require_same_extractor(first.extractor, second.extractor, first.name, second.name)
    if first.feature_size != second.feature_size:
        raise UserError(
            f"{first.name} has features of width {first.feature_size}, but {second.name} has {second.feature_size}. "
            f"Use stores from one extractor."
        )


class UnitedSources(RegionSource):
    """Several sources as one, without copying. A key may be in only one of them."""

    def __init__(self, sources: Sequence[RegionSource]) -> None:
        names = [source.name for source in sources]
        self.sources, self.name = sources, " + ".join(names if len(names) < 5 else [names[0], "…", names[-1]])
        described = min(sources, key=lambda source: (source.without_photos, not source.extractor))
        self.without_photos, self.class_names = described.without_photos, described.class_names
        self.extractor, self.feature_size = described.extractor, described.feature_size
        self.num_classes = next((source.num_classes for source in sources if source.num_classes), None)
        for source in sources:
            require_same_features(described, source)
        self._starts = [0, *accumulate(map(len, sources))]
        if len(sources) > 1:
            self._require_distinct_keys()

    def _require_distinct_keys(self) -> None:
        counts = self.catalog["key"].value_counts()
        if len(repeated := counts.field("values").filter(pc.greater(counts.field("counts"), 1))):
            key = repeated[0].as_py()
            owners = " and ".join(source.name for source in self.sources if key in source)
            raise UserError(f"The image '{key}' is in both {owners}. Each key may be in only one store.")

    def parts(self) -> list[RegionSource]:
        return [part for source in self.sources for part in source.parts()]

    def read_catalog(self) -> pa.Table:
        return pa.concat_tables(source.catalog for source in self.sources)

    def read_row(self, row: int, class_probs: bool = True) -> Regions:
        place = bisect_right(self._starts, row) - 1
        return self.sources[place].read_row(row - self._starts[place], class_probs)

    def content_hashes(self) -> np.ndarray:
        return np.concatenate([source.content_hashes() for source in self.sources])

    def photo_digests(self, rows: np.ndarray) -> pa.Array:
        order = rows.argsort()
        parts = zip(self.sources, np.split(rows[order], rows[order].searchsorted(self._starts[1:-1])), strict=True)
        found = [source.photo_digests(own - self._starts[place]) for place, (source, own) in enumerate(parts)]
        return pa.concat_arrays(found).take(order.argsort())

    def thumbnails(self) -> pa.ChunkedArray:
        return pa.chunked_array([chunk for one in self.sources for chunk in one.thumbnails().chunks], pa.large_binary())


class CappedSource(UnitedSources):
    """Each photo's first `count` regions. Boxes that people drew are in no order of merit, so they all stay."""

    def __init__(self, source: RegionSource, count: int) -> None:
        if count < 1:
            raise UserError(f"max_regions must be at least 1, not {count}.")
        self.count = count
        super().__init__([source])

    def read_catalog(self) -> pa.Table:
        catalog = super().read_catalog()
        counts, limit = catalog["num_regions"], pa.scalar(min(self.count, 2**31 - 1), pa.int32())
        capped = pc.if_else(catalog["annotated"], counts, pc.min_element_wise(counts, limit))
        return catalog.set_column(catalog.column_names.index("num_regions"), "num_regions", capped)

    def read_row(self, row: int, class_probs: bool = True) -> Regions:
        return super().read_row(row, class_probs).first(self.catalog["num_regions"][row].as_py())


class DictionarySource(RegionSource):
    """Regions that a user holds in memory."""

    def __init__(self, regions: Mapping[str, Regions]) -> None:
        from ..processing.extractor_base import require_same_extractor

        if not regions:
            raise UserError("The dictionary of regions is empty.")
        self.regions, self.name = {str(key): photo for key, photo in regions.items()}, "the given regions"
        first_key, first = next(iter(self.regions.items()))
        self.extractor, self.feature_size = first.extractor, first.features.shape[1]
        self.num_classes = next((r.class_probs.shape[1] for r in regions.values() if r.class_probs is not None), None)
        for key, photo in self.regions.items():
            require_same_extractor(first.extractor, photo.extractor, first_key, key)
            photo.check(key)
            if (width := photo.features.shape[1]) != self.feature_size:
                raise UserError(f"{key} has features of width {width}, but {first_key} has {self.feature_size}.")

    def read_catalog(self) -> pa.Table:
        rows = [
            (key, *photo.size, len(photo), False, photo.class_probs is not None) for key, photo in self.regions.items()
        ]
        return pa.table(list(map(list, zip(*rows, strict=True))), schema=CATALOG_SCHEMA)

    def read_row(self, row: int, class_probs: bool = True) -> Regions:
        return self.regions[self.catalog["key"][row].as_py()]

    def content_hashes(self) -> np.ndarray:
        return cell_hashes(pa.chunked_array([list(map(regions_digest, self.regions.values()))]))


def append_regions(first: Regions, second: Regions) -> Regions:
    """One photo's regions from two sources. Where only one has class probabilities, the other's are all zero."""
    import torch

    probs = None
    if known := [part.class_probs for part in (first, second) if part.class_probs is not None]:
        none, parts = known[0].new_zeros(1, known[0].shape[1]), (first, second)
        probs = torch.cat([none.expand(len(one), -1) if one.class_probs is None else one.class_probs for one in parts])
    scale = torch.tensor(first.size * 2) / torch.tensor(second.size * 2)
    return replace(
        first,
        features=torch.cat([first.features, second.features]),
        boxes=torch.cat([first.boxes, second.boxes * scale]),
        stored_positions=torch.cat([first.positions, second.positions]),
        class_probs=probs,
        scores=None,
        objects=None,
        attributes=None,
    )
