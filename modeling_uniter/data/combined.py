"""Region sources made of others: several stores as one, one store's regions after another's, a plain dictionary."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..processing.extractor_base import require_same_extractor
from ..processing.regions import Regions
from ..runtime.errors import UserError
from .digests import cell_hashes, regions_digest
from .store import CATALOG_SCHEMA, RegionSource


def require_same_features(first: RegionSource, second: RegionSource) -> None:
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
        counts = self.catalog["key"].value_counts()
        if len(repeated := counts.field("values").filter(pc.greater(counts.field("counts"), 1))):
            key = repeated[0].as_py()
            owners = " and ".join(source.name for source in sources if key in source)
            raise UserError(f"The image '{key}' is in both {owners}. Each key may be in only one store.")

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

    def origins(self) -> dict[str, str]:
        return {key: origin for source in self.sources for key, origin in source.origins().items()}


class CappedSource(RegionSource):
    """Each photo's first `count` regions. Boxes that people drew are in no order of merit, so they all stay."""

    def __init__(self, source: RegionSource, count: int) -> None:
        if count < 1:
            raise UserError(f"max_regions must be at least 1, not {count}.")
        self.source, self.count, self.name = source, count, source.name
        self.extractor, self.feature_size, self.num_classes = source.extractor, source.feature_size, source.num_classes
        self.class_names, self.without_photos = source.class_names, source.without_photos

    def read_catalog(self) -> pa.Table:
        catalog = self.source.catalog
        counts, limit = catalog["num_regions"], pa.scalar(min(self.count, 2**31 - 1), pa.int32())
        capped = pc.if_else(catalog["annotated"], counts, pc.min_element_wise(counts, limit))
        return catalog.set_column(catalog.column_names.index("num_regions"), "num_regions", capped)

    def read_row(self, row: int, class_probs: bool = True) -> Regions:
        return self.source.read_row(row, class_probs).first(self.catalog["num_regions"][row].as_py())

    def photo_digests(self, rows: np.ndarray) -> pa.Array:
        return self.source.photo_digests(rows)

    def thumbnails(self) -> pa.ChunkedArray:
        return self.source.thumbnails()


class DictionarySource(RegionSource):
    """Regions that a user holds in memory."""

    def __init__(self, regions: Mapping[str, Regions]) -> None:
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

    def origins(self) -> dict[str, str]:
        return {}


def append_regions(first: Regions, second: Regions) -> Regions:
    """One photo's regions from two sources. Where only one has class probabilities, the other's are all zero."""
    probs = None
    if known := [part.class_probs for part in (first, second) if part.class_probs is not None]:
        probs = torch.cat(
            [
                known[0].new_zeros(len(part), known[0].shape[1]) if part.class_probs is None else part.class_probs
                for part in (first, second)
            ]
        )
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
