"""`uniter index` as a function."""

import hashlib
import json
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ..data.examples import Examples
from ..data.extraction import extract_photos
from ..data.keys import missing_image_advice, with_numbers_resolved
from ..data.store import RegionSource, RegionStore
from ..data.store_writer import StoreWriter
from ..data.tables import Table, is_embedded
from ..inference.opening import on_device
from ..processing.extractor_base import require_same_extractor
from ..runtime.errors import UserError
from ..runtime.files import PathLike, remove_drafts, sole_writer, write_json
from ..runtime.processes import on_main
from ..runtime.stopping import stops_deferred
from ..tasks.running import on_device as inputs_on_device
from ..tasks.vectors import embed_regions, in_order
from ..training.inputs import PhotoExtraction, as_tables, open_regions
from ..training.shortlisting import fit_shortlist
from .index_files import (
    FITTED_MODEL,
    FORMAT,
    FORMAT_VERSION,
    MANIFEST,
    REGIONS,
    SHARD_ROWS,
    Shelf,
    probe,
    read_manifest,
    same_answers,
)
from .index_rows import COLUMNS, read_entries
from .querying import SearchIndex

logger = logging.getLogger(__name__)

Entry = dict[str, Any]


def build_index(
    model: PathLike,
    output_dir: PathLike,
    *,
    regions: Any = None,
    images: Any = None,
    data: Any = None,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> SearchIndex:
    """Make an index, or add to one. Only new and changed photos and texts are embedded.

    Args:
        model: A pre-trained or retrieval checkpoint. One without a shortlist gets one fitted to the pairs of `data`.
        regions, images: The photos: stores, or folders and archives to extract.
        data: Tables with an `image` column. Their `text` can be searched too, and hits carry the other columns.
            With `split`, only the photos of that split are indexed.
    """
    if images and regions:
        raise UserError("Give --regions or --images, not both.")
    if data is None and (split or columns or not (images or regions)):
        raise UserError("Give the photos with --regions or --images. --split and --column go with --data.")
    folder = Path(output_dir)
    tables = [] if data is None else as_tables(data, split, columns, role=None)
    entries = [entry for table in tables for entry in read_entries(table)]
    source = open_regions(regions)
    writer = _IndexWriter(folder, model, can_fit=any("text" in entry for _, entry in entries))
    with ExitStack() as held:  # the processes of a launch share extracting and embedding; the main one writes the rest
        on_main(lambda: held.enter_context(sole_writer(folder)))
        writer.manifest = on_main(writer.begin)
        indexed = on_main(lambda: writer.photos.column("key"))
        if source is None:
            writer.extract(images, tables, only_named=bool(split))
        else:
            entries = _with_photos(entries, source, indexed)
            wanted = dict.fromkeys(entry["image"] for _, entry in entries) if split else source
            on_main(lambda: writer.copy(source, [key for key in wanted if key in source]))
        store = RegionStore(folder / REGIONS)
        entries = _with_photos(entries, store, list(writer.unreadable))
        writer.use_shortlist(tables, store)
        writer.embed(store, [entry for _, entry in entries if entry["image"] not in writer.unreadable])
    return SearchIndex(folder, (writer.model, writer.processor))


def _with_photos(
    entries: Sequence[tuple[str, Entry]], source: RegionSource, also: Sequence[str]
) -> list[tuple[str, Entry]]:
    """The entries, with numeric ids resolved. Each must name a photo of `source` or `also`."""
    known = dict.fromkeys([*source, *also])
    named = pa.array([entry["image"] for _, entry in entries], pa.string())
    keys = with_numbers_resolved(named, pa.array(list(known), pa.string())).to_pylist()
    for (place, _), key in zip(entries, keys, strict=True):
        if key not in known:
            raise UserError(f"{place}: there is no photo '{key}'. {missing_image_advice(key, source)}")
    return [(place, entry | {"image": key}) for (place, entry), key in zip(entries, keys, strict=True)]


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:32]


class _IndexWriter:
    """Writing the manifest commits the shards, so a stop loses only the shard in progress."""

    def __init__(self, folder: Path, model: PathLike, can_fit: bool) -> None:
        self.folder, self.name = folder, os.path.abspath(model) if os.path.exists(model) else str(model)
        self.unreadable: set[str] = set()
        is_new = not (folder / MANIFEST).exists()
        if is_new and folder.exists() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise UserError(f"{folder} holds other files and is not an index. Choose an empty folder.")
        self.model, self.processor = on_device(model, "retrieval")
        if not (self.model.has_shortlist or can_fit or (folder / FITTED_MODEL / "config.json").exists()):
            raise UserError(f"{model} has no shortlist. Give --data, a table of `image` and `text` to fit one to.")

    def begin(self) -> dict[str, Any]:
        remove_drafts(self.folder)
        new: dict[str, Any] = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "probe": {},
            "sources": [],
            "photos": [],
            "texts": [],
        }
        self.manifest: dict[str, Any] = read_manifest(self.folder) if (self.folder / MANIFEST).exists() else new
        self.photos, self.texts = (Shelf(self.folder, kind, self.manifest[kind]) for kind in ("photos", "texts"))
        found = probe(self.model)
        stored = self.manifest["probe"] if len(self.photos) else {}
        if not same_answers({name: stored[name] for name in found if name in stored}, found) or (
            stored and not self.model.has_shortlist and self.manifest["model"] != FITTED_MODEL
        ):
            raise UserError(
                f"{self.folder} was made with another model than {self.name}. Give that model, or a new --output-dir."
            )
        if self.model.has_shortlist or not stored:
            self.manifest |= {"model": self.name, "probe": found}
        self._commit()
        return self.manifest

    def extract(self, images: Any, tables: Sequence[Table], only_named: bool) -> None:
        store = self.folder / REGIONS
        if images:
            paths = [images] if isinstance(images, str | os.PathLike) else images
            self.manifest["sources"] = list(dict.fromkeys([*map(os.path.abspath, paths), *self.manifest["sources"]]))
        if images and not only_named:
            self.unreadable.update(extract_photos(images, store, self.processor.get_extractor(), shared=True).skipped)
        for table in tables:
            examples = Examples("retrieval", table.read(COLUMNS))
            named = [is_embedded(key) or bool(images and only_named) for key in examples.values("image")]
            if any(named):
                extraction = PhotoExtraction(images, store, self.processor.get_extractor, shared=True)
                extraction.run([examples.select(np.flatnonzero(named))], [table], COLUMNS)
                self.unreadable.update(extraction.skipped)
        if not store.exists():
            raise UserError("The table names its photos. Give them with --regions or --images.")

    def copy(self, source: RegionSource, keys: Sequence[str]) -> None:
        """Re-ranking reads regions, and a copy keeps the index whole when the store moves or changes."""
        require_same_extractor(self.processor.extractor, source.extractor, self.name, source.name)
        if source.feature_size != (width := self.model.config.region_feature_size):
            raise UserError(f"{source.name} has features of width {source.feature_size}, but the model takes {width}.")
        with StoreWriter(self.folder / REGIONS, source.extractor, source.class_names) as store:
            for key in keys:
                regions = source[key]
                fingerprint = _digest(*(part.float().numpy().tobytes() for part in (regions.features, regions.boxes)))
                if store.fingerprints.get(key) != fingerprint:
                    store.add(key, regions, fingerprint)

    def use_shortlist(self, tables: Sequence[Table], store: RegionStore) -> None:
        if self.model.has_shortlist:
            return
        if self.manifest["model"] != FITTED_MODEL:
            logger.info("%s has no shortlist, so one is fitted to the table's pairs.", self.name)
            fit_shortlist(self.name, tables, self.folder / FITTED_MODEL, regions=store, overwrite=True)
        self.model, self.processor = on_device(self.folder / FITTED_MODEL, "retrieval")
        self.manifest |= {"model": FITTED_MODEL, "probe": probe(self.model)}

    def embed(self, store: RegionStore, entries: Sequence[Entry]) -> None:
        rows_of: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            rows_of[entry["image"]].append(entry)
        earlier = on_main(lambda: dict(zip(self.photos.column("key"), self.photos.column("fields"), strict=True)))
        photos = {
            key: json.dumps(rows_of[key][0])
            if key in rows_of
            else earlier.get(key, json.dumps({"image": key, "fields": {}}))
            for key in store
        }
        counts = store.catalog["num_regions"].to_numpy()

        def photo_vectors(keys: list[str]) -> torch.Tensor:
            lengths = counts[[store.row_of(key) for key in keys]]
            return in_order(self.model, lengths, lambda part: embed_regions(self.model, [store[keys[p]] for p in part]))

        self._update("photos", photos, photo_vectors, store.fingerprints())

        # The table's rows replace the earlier texts of the photos that it names.
        texts = {
            json.dumps([key, place]): row for key in rows_of for place, row in enumerate(rows_of[key]) if "text" in row
        }

        def is_outdated(key: str) -> bool:
            return key not in texts and json.loads(key)[0] in rows_of

        on_main(lambda: self.texts.remove(list(filter(is_outdated, self.texts.column("key")))))

        def text_vectors(keys: list[str]) -> torch.Tensor:
            def work(part: np.ndarray) -> torch.Tensor:
                inputs = self.processor(text=[texts[keys[place]]["text"] for place in part], max_length=limit)
                return self.model.text_vectors(inputs_on_device(self.model, inputs))

            limit = self.model.config.max_position_embeddings
            return in_order(self.model, np.array([len(texts[key]["text"]) // 4 + 2 for key in keys]), work)

        self._update("texts", {key: json.dumps(row) for key, row in texts.items()}, text_vectors, {})
        on_main(self._commit)

    def _update(
        self,
        kind: str,
        fields: dict[str, str],
        embed: Callable[[list[str]], torch.Tensor],
        contents: Mapping[str, str | None],
    ) -> None:
        def find_stale() -> list[str]:
            known = dict(zip(*map(getattr(self, kind).column, ("key", "fingerprint")), strict=True))
            return [key for key in fields if known.get(key) != prints[key]]

        def add(keys: list[str], vectors: torch.Tensor) -> None:
            getattr(self, kind).add(keys, [prints[key] for key in keys], [fields[key] for key in keys], vectors)
            self._commit()

        prints = {key: _digest(row.encode(), str(contents.get(key)).encode()) for key, row in fields.items()}
        stale = on_main(find_stale)
        logger.info("Embedding %d %s; %d are unchanged.", len(stale), kind, len(fields) - len(stale))
        for start in range(0, len(stale), SHARD_ROWS):
            keys = stale[start : start + SHARD_ROWS]
            with stops_deferred():
                on_main(partial(add, keys, embed(keys)))

    def _commit(self) -> None:
        shelves = (self.photos, self.texts)
        write_json(self.folder / MANIFEST, self.manifest | {shelf.kind: list(shelf.shards) for shelf in shelves})
        for shelf in shelves:
            shelf.delete_unlisted()
