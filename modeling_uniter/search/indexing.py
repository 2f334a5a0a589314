"""`uniter index` as a function."""

import json
import logging
from collections.abc import Mapping, Sequence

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
) -> SearchIndex:
    """Make an index, or bring one up to date. Only what is new or changed is embedded, and deleted photos go.

    Args:
        model: A pre-trained or retrieval checkpoint. One without a shortlist gets one fitted to the pairs of `data`.
            By default the one that made the index or, for a new index, the starter.
        output_dir: A new index, or one to add to.
        regions: The photos, as stores.
        images: The photos, as folders and archives to extract.
        data: Tables with an `image` column. Their `text` can be searched too, and hits carry the other columns.
        split: Index only the rows and photos of this split of `data`.
        columns: Our column names to the tables'.
        encoding: That of the tables, if it is not UTF-8.
    """
    if output_dir is None:
        raise UserError("Give the index's folder as `output_dir`.")
    if images and regions:
        raise UserError("Give --regions or --images, not both.")
    if data is None and (split or columns or not (images or regions)):
        raise UserError("Give the photos with --regions or --images. --split and --column go with --data.")
    folder = ShardedFolder(output_dir, "index", MANIFEST, shared=True)
    rows = None if data is None else Rows(as_tables(data, split, columns, None, encoding))
    source, has_texts = open_regions(regions), rows is not None and rows.has_texts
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
                photos.extract_all(images)
            if rows:
                rows.examples = photos.extract_named(rows.examples, rows.tables, images, bool(images and split))
        present, absent = photos.survey()
        store = RegionStore(photos.store)
        photo_entries, text_entries = _entries(
            writer, present, rows.by_photo(present, absent, "the index") if rows else {}
        )
        writer.use_shortlist(text_entries.values(), store, has_texts)
        writer.embed(photo_entries, text_entries, store)
        if deleted := [key for key in store if key in absent]:
            logger.info("Removed %d photos that were deleted, such as %s.", len(deleted), deleted[0])
            del store  # Windows deletes no shard that is mapped
            on_main(lambda: photos.remove(deleted))
    index = SearchIndex(output_dir, writer.model.pair)
    index.report = {"removed": len(deleted)} | photos.report.left_out()
    return index


def _entries(
    writer: IndexWriter, keys: Sequence[str], rows_of: Mapping[str, list[Entry]]
) -> tuple[dict[str, Entry], dict[str, Entry]]:
    """What the index is to hold for photos and for texts. A table's rows replace the earlier ones of its photos."""
    earlier = writer.photos.entries()
    photos = {key: rows_of[key][0] if key in rows_of else earlier.get(key, Entry(image=key, fields={})) for key in keys}
    kept = photos.keys() - rows_of.keys()
    texts = {key: entry for key, entry in writer.texts.entries().items() if entry["image"] in kept}
    new = {json.dumps([key, place]): row for key in rows_of for place, row in enumerate(rows_of[key]) if "text" in row}
    return photos, texts | new
