"""`uniter index` as a function."""

import json
import logging
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ..checkpoints.starter import STARTER
from ..data.shards import ShardedFolder
from ..data.store import RegionStore
from ..data.table_photos import Photos
from ..data.tables import TableSource, as_tables
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.processes import on_main
from ..training.inputs import RegionsLike, open_regions
from .index_files import FITTED_MODEL, MANIFEST, REGIONS, Entry, read_manifest
from .index_model import IndexModel, find_model
from .index_photos import IndexPhotos
from .index_rows import Rows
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
) -> SearchIndex:
    """Make an index, or bring one up to date. Only what is new or changed is embedded, and deleted photos go.

    Args:
        model: A pre-trained or retrieval checkpoint. One without a shortlist gets one fitted to the pairs of `data`.
            By default the one that made the index or, for a new index, the starter.
        output_dir: A new index, or one to add to.
        regions: The photos, as stores or other indexes.
        images: The photos, as folders and archives to extract.
        data: Tables with an `image` column. Their `text` can be searched too, and hits carry the other columns.
        split: Index only the rows and photos of this split of `data`.
        columns: Our column names to the tables'.
        encoding: That of the tables, if it is not UTF-8.
        shard: Such as "3/64": one of 64 parts of `images`, for an index of its own. `regions` then unites them.
    """
    if output_dir is None:
        raise UserError("Give the index's folder as `output_dir`.")
    if images and regions:
        raise UserError("Give --regions or --images, not both.")
    if data is None and (split or columns or not (images or regions)):
        raise UserError("Give the photos with --regions or --images. --split and --column go with --data.")
    if shard and (data is not None or not images):
        raise UserError("--shard divides --images. Give --data when you unite the parts with --regions.")
    folder = ShardedFolder(output_dir, "index", MANIFEST, shared=True)
    rows = None if data is None else Rows(as_tables(data, split, columns, None, encoding))
    source, has_texts = open_regions(_stores_of(regions)), rows is not None and rows.has_texts
    if model is None and (folder.path / MANIFEST).exists():
        start = find_model(folder.path, read_manifest(folder.path), None)
    else:
        start = IndexModel(model or STARTER)
    if not (start.shortlist.is_fitted or has_texts or (folder.path / FITTED_MODEL / "config.json").exists()):
        raise UserError(f"{model} has no shortlist. Give --data, a table of `image` and `text` to fit one to.")
    with folder:
        writer = IndexWriter(folder, start)
        photos = IndexPhotos(folder.path / REGIONS, start, writer.manifest["sources"])
        if source is not None:
            present, absent = photos.survey()
            known = dict.fromkeys([*source, *present])
            named = rows.by_photo(known, absent.difference(known), source.name) if rows else {}
            photos.copy(source, named if split else None)
        else:
            if images and not split:
                photos.extract_all(images, shard)
            if rows:
                rows.examples = photos.extract_named(rows.examples, rows.tables, images, bool(images and split))
        present, absent = photos.survey()
        store = RegionStore(photos.store)
        moves = _moves(store, present, absent, writer)
        rows_of = rows.by_photo(present, absent, "the index") if rows else {}
        photo_entries, text_entries = _entries(writer, present, rows_of, moves)
        writer.use_shortlist(text_entries.values(), store, has_texts)
        writer.embed(photo_entries, text_entries, store)
        if deleted := [key for key in store if key in absent]:
            logger.info("Removed %d photos that were deleted or moved, such as %s.", len(deleted), deleted[0])
            del store  # Windows deletes no shard that is mapped
            on_main(lambda: photos.remove(deleted))
    index = SearchIndex(output_dir, writer.model.pair)
    counts = {"extracted": photos.report.extracted, "moved": len(moves), "removed": len(deleted) - len(moves)}
    index.report = counts | photos.report.left_out()
    return index


def _stores_of(regions: RegionsLike) -> RegionsLike:
    """An index stands for the store inside it, and a folder of indexes for all of theirs."""
    if isinstance(regions, str | os.PathLike):
        indexes = [*Path(regions).glob(MANIFEST)] or sorted(Path(regions).glob(f"*/{MANIFEST}"))
        return [manifest.parent / REGIONS for manifest in indexes] or regions
    return list(map(_stores_of, regions)) if isinstance(regions, list | tuple) else regions


def _moves(store: RegionStore, present: Sequence[str], absent: Collection[str], writer: IndexWriter) -> dict[str, str]:
    """The new key of each indexed photo that has gone from its place, and is in another."""
    indexed = writer.photos.by_key("fingerprint") if absent else {}
    gone, moves = dict[str, list[str]](), {}
    for key in (key for key in indexed if key in absent and key in store):
        gone.setdefault(store.photo_of(key), []).append(key)
    for key in present if gone else ():
        if key not in indexed and (earlier := gone.get(store.photo_of(key))):
            moves[earlier.pop(0)] = key
    return moves


def _entries(
    writer: IndexWriter, keys: Sequence[str], rows_of: Mapping[str, list[Entry]], moves: Mapping[str, str]
) -> tuple[dict[str, Entry], dict[str, Entry]]:
    """What the index is to hold for photos and for texts. A table's rows replace the earlier ones of its photos."""

    def followed(entry: Entry) -> Entry:
        return entry | {"image": moves[entry["image"]]} if entry["image"] in moves else entry

    earlier = {entry["image"]: entry for entry in map(followed, writer.photos.each_entry())}
    photos = {key: rows_of[key][0] if key in rows_of else earlier.get(key, Entry(image=key, fields={})) for key in keys}
    kept = photos.keys() - rows_of.keys()
    texts = {}
    for key, entry in writer.texts.entries().items():
        if (image := followed(entry)["image"]) in kept:
            texts[json.dumps([image, json.loads(key)[1]])] = followed(entry)
    new = {json.dumps([key, place]): row for key in rows_of for place, row in enumerate(rows_of[key]) if "text" in row}
    return photos, texts | new
