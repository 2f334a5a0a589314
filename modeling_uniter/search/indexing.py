"""`uniter index` as a function."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

from ..checkpoints.starter import STARTER, is_starter_name
from ..data.shards import ShardedFolder
from ..data.store import MANIFEST as STORE_MANIFEST
from ..data.store import RegionStore
from ..data.store import read_manifest as read_store_manifest
from ..data.table_photos import Photos
from ..data.tables import TableSource, as_tables
from ..inference.inputs import RegionsLike, open_regions
from ..processing.extractor_base import Device
from ..processing.graphs import use_runtime
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.processes import on_main
from .index_files import FITTED_MODEL, MANIFEST, REGIONS, read_manifest
from .index_model import IndexModel, find_model
from .index_photos import IndexPhotos, index_of, parts_of
from .index_rows import Given, Records
from .index_writer import IndexWriter
from .querying import SearchIndex

logger = logging.getLogger(__name__)


def build_index(
    model: PathLike | None = None,
    output_dir: PathLike | None = None,
    *,
    regions: RegionsLike = None,
    images: Photos | None = None,
    data: TableSource | None = None,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    shard: str | None = None,
    prune: bool = False,
    device: Device = None,
    runtime: str | None = None,
) -> SearchIndex:
    """Make an index, or bring one up to date. Only what is new or changed is read and embedded.

    A photo that is gone leaves the hits, and comes back with its rows.

    Args:
        model: A pre-trained or retrieval checkpoint. One without a shortlist gets one fitted to the pairs of `data`.
            By default the one that made the index or, for a new index, the starter.
        output_dir: A new index, or one to add to.
        regions: The photos, as stores or other indexes.
        images: The photos, as folders and archives to extract.
        data: Tables with an `image` column. Their `text` can be searched too, and hits carry the other columns.
            A column replaces that column of earlier tables for the photos that it is filled for.
        split: Index only the rows and photos of this split of `data`.
        columns: Our column names to the tables'.
        encoding: That of the tables, if it is not UTF-8.
        shard: Such as "3/64": one of 64 parts of `images`, for an index of its own. `regions` then unites them.
        prune: Forget the photos that are gone or cannot be reached, with their rows.
        device: Such as "cpu", "cuda:1" or "mps". By default CUDA, where there is one.
        runtime: "torch" keeps the towers and the detector on PyTorch, in this process.
    """
    use_runtime(runtime)
    if output_dir is None:
        raise UserError("Give the index's folder as `output_dir`.")
    if images and regions:
        raise UserError("Give --regions or --images, not both.")
    has_work = images or regions or (prune and Path(output_dir, MANIFEST).exists())
    if data is None and (split or columns or not has_work):
        raise UserError("Give the photos with --regions or --images. --split and --column go with --data.")
    if shard and (data is not None or not images):
        raise UserError("--shard divides --images. Give --data when you unite the parts with --regions.")
    folder = ShardedFolder(output_dir, "index", MANIFEST, shared=True)
    given = None if data is None else Given.read(as_tables(data, split, columns, None, encoding))
    source, has_texts = open_regions(_stores_of(regions)), given is not None and given.has_texts
    if model is None and (folder.path / MANIFEST).exists():
        start = find_model(folder.path, read_manifest(folder.path), None, device)
    else:
        start = IndexModel(model or STARTER, device)
    if not (start.shortlist.is_fitted or has_texts or (folder.path / FITTED_MODEL / "config.json").exists()):
        raise UserError(f"{model} has no shortlist. Give --data, a table of `image` and `text` to fit one to.")
    if (folder.path / REGIONS / STORE_MANIFEST).exists():
        start.go_on_with(read_store_manifest(folder.path / REGIONS)["extractor"])
    elif source is not None and is_starter_name(start.name):
        start.go_on_with(source.extractor)
    with folder:
        writer = IndexWriter(folder, start)
        photos, records = IndexPhotos(folder.path, start, writer.manifest["sources"]), writer.records
        renamed: Mapping[str, str] = {}
        if source is not None:
            known = dict.fromkeys([*source, *photos.keys()])
            named = given.keys_among(known, records.former_photos().keys() - known, {}, source.name) if given else {}
            if given:
                given.require_own(named, source, source.name)
            photos.copy(source, set(named.values()) if split else None)
            renamed = photos.report.aliases
        elif images and not split:
            photos.extract_all(images, shard)
        if source is None and given:
            renamed = photos.extract_named(given, images, bool(split), records.former_photos())
        if not (present := photos.present(prune)):
            raise UserError(f"None of the photos of {output_dir} is where it was. Give their place with --images.")
        counts = records.follow(present, photos.is_edit)
        for other in filter(None, map(index_of, parts_of(source)) if source is not None else ()):
            records.adopt(Records.read(other, read_manifest(other)))
        if given:
            absent = {*records.former_photos(), *photos.keys(), *photos.report.skipped}.difference(present)
            keys = given.keys_among(present, sorted(absent), renamed, "the index")
            guessed = {name: key for name, key in keys.items() if key != renamed.get(name, name)}
            given.require_own(guessed, RegionStore(photos.path), "the index")
            records.add(given, keys)
        if prune:
            counts["pruned"] = records.prune(lambda: on_main(photos.unseen))
        writer.save_records()
        photo_entries, text_entries = records.entries()
        writer.use_shortlist(text_entries.values(), RegionStore(photos.path), has_texts)
        writer.embed({key: photo_entries[key] for key in present}, text_entries, RegionStore(photos.path))
        on_main(lambda: photos.set_aside(present, {photo for photo, record in records.items() if not record.keys}))
    if counts["removed"] and not prune:
        logger.info("%d photos are gone. They come back with their rows, until --prune.", counts["removed"])
    index = SearchIndex(output_dir, writer.model.pair)
    index.report = {"extracted": photos.report.extracted} | counts | photos.report.left_out()
    return index


def _stores_of(regions: RegionsLike) -> RegionsLike:
    """An index stands for the store inside it, and a folder of indexes for all of theirs."""
    if isinstance(regions, str | os.PathLike):
        indexes = [*Path(regions).glob(MANIFEST)] or sorted(Path(regions).glob(f"*/{MANIFEST}"))
        return [manifest.parent / REGIONS for manifest in indexes] or regions
    return list(map(_stores_of, regions)) if isinstance(regions, list | tuple) else regions
