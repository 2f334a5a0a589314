"""`uniter index` as a function: it keeps an index's region stores and its vectors up to date."""

import json
import logging
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np

from ..checkpoints.starter import STARTER, is_starter_name, versioned
from ..data.digests import (
    Traits,
    as_thumbnails,
    copy_digest,
    have_near_duplicate,
    joined_digest,
    photo_digest,
    stored_digest,
)
from ..data.extraction import ExtractionReport, StoreWriter, extract_photos
from ..data.keys import match_places
from ..data.photos import SOURCES, SOURCES_OF_FORMAT_1, PhotoSources, Sighting, open_photos, photo_file
from ..data.shards import FORMAT_VERSION, Shard, ShardedFolder
from ..data.store import MANIFEST as STORE_MANIFEST
from ..data.store import RegionSource, RegionStore, UnitedSources
from ..data.store import read_manifest as read_store_manifest
from ..data.table_photos import Photos, extract_named
from ..data.tables import TableSource, as_tables, is_embedded
from ..inference.opening import RegionsLike, open_regions
from ..processing.extractor_base import Device, require_same_extractor
from ..processing.graphs import use_runtime
from ..processing.regions import Regions
from ..runtime.errors import MISTAKES, UserError
from ..runtime.files import PathLike, digest, relative_place
from ..runtime.processes import on_main, stops_deferred
from ..tasks.ranking import Arrays
from .index_files import (
    FITTED_MODEL,
    GONE,
    MANIFEST,
    REGIONS,
    SHARD_ROWS,
    Entry,
    Reader,
    Shelf,
    new_manifest,
    read_manifest,
    vectors_of,
)
from .index_model import IndexModel, find_model
from .index_rows import COLUMNS, Given, Records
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
    on_main(partial(_prepare_searches, index, writer))
    index.report = {"extracted": photos.report.extracted} | counts | photos.report.left_out()
    return index


def _prepare_searches(index: SearchIndex, writer: "IndexWriter") -> None:
    """Make the graphs now, so that the first search is quick. Without the text tower's files, that one makes them."""
    if writer.model.has_steps:
        with suppress(OSError):
            writer.model.reader(Reader.note_of(index.path, writer.manifest, None, index.store.extractor))


def _stores_of(regions: RegionsLike) -> RegionsLike:
    """An index stands for the store inside it, and a folder of indexes for all of theirs."""
    if isinstance(regions, str | os.PathLike):
        indexes = [*Path(regions).glob(MANIFEST)] or sorted(Path(regions).glob(f"*/{MANIFEST}"))
        return [manifest.parent / REGIONS for manifest in indexes] or regions
    return list(map(_stores_of, regions)) if isinstance(regions, list | tuple) else regions


class IndexPhotos:
    """An index's region stores: one of the photos that are present, and one of those that may come back.

    Every process of a launch makes the same calls. They divide the extracting, and the main one writes the rest.
    """

    def __init__(self, index: Path, model: IndexModel, places_of_format_1: Collection[str]) -> None:
        self.path, self._gone_path, self.model, self.report = index / REGIONS, index / GONE, model, ExtractionReport()
        self._earlier, self._gone = _opened(self.path), _opened(self._gone_path)  # their maps outlive replaced rows
        self._holders = cache(self._find_holders)
        on_main(lambda: self._trace(places_of_format_1))  # it also waits until every process has opened them

    def keys(self) -> list[str]:
        return on_main(lambda: list(_opened(self.path) or ()))

    def copy(self, source: RegionSource, only: Collection[str] | None) -> None:
        """Re-ranking reads regions, and a copy keeps the index whole when the store moves or changes."""
        require_same_extractor(self.model.processor.extractor, source.extractor, self.model.name, source.name)
        for part in (parts := parts_of(source)):
            if part.feature_size != (width := self.model.network.config.region_feature_size):
                raise UserError(f"{part.name} has features of width {part.feature_size}, but the model takes {width}.")
        for part in parts:
            self.report.aliases |= on_main(
                partial(self._copy, part, [key for key in part if only is None or key in only])
            )

    def extract_all(self, images: Photos, shard: str | None) -> None:
        extractor = self.model.extractor()
        self.report += extract_photos(images, self.path, extractor, shard=shard, shared=True, spare=self._gone)

    def extract_named(
        self, given: Given, images: Photos | None, afresh: bool, former: Collection[str]
    ) -> dict[str, str]:
        """Extract the photos that the tables hold or name by their paths and, `afresh`, those named in `images`.

        Returns the keys of those whose names are not their keys.
        """
        names, renamed = given.examples.keys.to_pylist(), dict(self.report.aliases)
        files = {name: [up / name for up in given.folders if os.path.isfile(up / name)] for name in names}
        known = [*self.keys(), *former, *self.report.skipped]
        is_new = np.array(match_places([renamed.get(name, name) for name in names], known).is_null())
        is_new |= [is_embedded(name) or bool(files[name]) for name in names]
        if images and afresh:
            with open_photos(images) as listed:
                is_new |= np.asarray(match_places(names, listed).is_valid())
        elif images:  # those among them were looked at just now
            key_at = {file.path: key for key, its in PhotoSources(self.path).files.items() for file in its}
            for place, name in enumerate(names):
                keys = {key_at.get(photo_file(file).origin) for file in files[name]}
                if len(keys) == 1 and all(keys) and name not in renamed:
                    renamed[name], is_new[place] = str(keys.pop()), False
        if is_new.any():
            new = given.examples.select(np.flatnonzero(is_new[given.examples.photos[:, 0]]))
            (found,), report = extract_named(
                [new], given.tables, COLUMNS, images, self.path, self.model.extractor, shared=True, is_cache=False
            )
            self.report += report
            renamed |= zip(new.values("image"), found.values("image"), strict=True)
        return renamed

    def present(self, prune: bool) -> dict[str, str]:
        """The photo under each key whose file is there. Those of an unplugged drive stay, unless they are elsewhere."""

        def look() -> dict[str, str]:
            photos, sources = store.photos() if (store := _opened(self.path)) else {}, PhotoSources(self.path)
            gone, away = sources.missing({key: files for key, files in sources.files.items() if key in photos})
            at_hand = {photo for key, photo in photos.items() if key not in gone and key not in away}
            gone.update(key for key in away if prune or photos[key] in at_hand)
            return {key: photo for key, photo in photos.items() if key not in gone}

        return on_main(look)

    def is_edit(self, earlier: str, photo: str) -> bool | None:
        """By how they look and when they were taken. A crop and another photo cannot be told apart by looks alone."""
        if not self._holders().keys() >= {earlier, photo}:
            return None
        first, second = (store.traits(key) for store, key in map(self._holders().__getitem__, (earlier, photo)))
        thumbnails = as_thumbnails([second.thumbnail, first.thumbnail])
        if len(thumbnails) == 2 and have_near_duplicate(thumbnails[:1], thumbnails[1:])[0]:
            return True
        return first.taken == second.taken if first.taken and second.taken else None

    def unseen(self) -> set[str]:
        """The photos of the files in the index's folders that it has not read: a renamed one is not to be forgotten."""
        seen = {file[:3] for files in PhotoSources(self.path).files.values() for file in files}
        photos = set()
        for source in filter(os.path.isdir, {source for source, *_ in seen}):
            with suppress(*MISTAKES), open_photos(source) as listed:
                for key, file in listed.items():
                    with suppress(OSError):
                        photos.update([] if Sighting.of(key, file)[:3] in seen else [photo_digest(file())])
        return photos

    def set_aside(self, present: Mapping[str, str], gone: Collection[str]) -> None:
        """Leave only the `present` keys in the store, and only the `gone` photos in the other."""
        store, holders = RegionStore(self.path), self._holders()
        if gone or self._gone:
            with StoreWriter(self._gone_path, store.extractor, store.class_names) as writer:
                writer.remove(writer.fingerprints.keys() - gone)
                for photo in gone:
                    if photo in holders and photo not in writer.fingerprints:
                        writer.copy(*holders[photo], photo)
        absent = [key for key in store if key not in present]
        self._holders.cache_clear()
        store = holders = self._earlier = self._gone = None  # type: ignore[assignment] # Windows deletes no mapped shard
        if absent:
            with StoreWriter(self.path, None, None) as writer:
                writer.remove(absent)

    def _find_holders(self) -> dict[str, tuple[RegionStore, str]]:
        stores = filter(None, (self._gone, self._earlier, _opened(self.path)))
        return {photo: (store, key) for store in stores for key, photo in store.photos().items()}

    def _copy(self, source: RegionSource, keys: list[str]) -> dict[str, str]:
        rows = np.array([source.row_of(key) for key in keys], np.int64)
        photos, origins = dict(zip(keys, source.photo_digests(rows).to_pylist(), strict=True)), source.origins()
        files = {key: [Sighting(origins[key].removesuffix(f"/{key}"), key)] for key in keys if key in origins}
        if index := index_of(source):
            files |= PhotoSources(index / REGIONS).files_of(keys)  # a store's photos may be deleted, but not an index's
        with StoreWriter(self.path, source.extractor, source.class_names) as writer:
            aliases = writer.admit({key: its[0] for key, its in files.items()}, photos.get)
            for name in keys:
                key, regions, traits = aliases.get(name, name), source[name], source.traits(name)
                if name in files:
                    writer.sources.note(key, files[name][0]._replace(photo=photos[name]))
                if not self._has(key, photos[name], regions, traits):
                    annotated = source.catalog["annotated"][source.row_of(name)].as_py()
                    writer.add(key, regions, copy_digest(regions), annotated, photos[name], traits)
        return aliases

    def _has(self, key: str, photo: str, regions: Regions, traits: Traits) -> bool:
        if not (store := self._earlier) or key not in store or store.photo_of(key) != photo:
            return False
        return stored_digest(store[key]) == stored_digest(regions) and traits in (store.traits(key), Traits())

    def _trace(self, places: Collection[str]) -> None:
        """Find each photo of an index that lists only the places of them all, the latest first."""
        if not (places and (store := self._earlier)) or any(
            (self.path / name).exists() for name in (SOURCES, SOURCES_OF_FORMAT_1)
        ):
            return
        files, reached = dict[str, Sighting](), []
        for place in places:
            with suppress(*MISTAKES), open_photos(place) as listed:
                files = {key: Sighting.of(key, file) for key, file in listed.items() if key in store} | files
                reached.append(os.path.realpath(place))
        if len(reached) == len(places):  # then any other that came from a file was deleted
            others = (key for key in store if key not in files and not is_embedded(key) and store.knows_file(key))
            files |= {key: Sighting(reached[0], key) for key in others}
        with StoreWriter(self.path, None, None) as writer:
            writer.sources.files.update({key: [file._replace(stamp=None)] for key, file in files.items()})


def parts_of(source: RegionSource) -> list[RegionSource]:
    return [part for one in source.sources for part in parts_of(one)] if isinstance(source, UnitedSources) else [source]


def index_of(source: RegionSource) -> Path | None:
    """The index whose store it is."""
    path = source.path if isinstance(source, RegionStore) else Path()
    return path.parent if path.name == REGIONS and path.with_name(MANIFEST).exists() else None


def _opened(path: Path) -> RegionStore | None:
    return RegionStore(path) if (path / STORE_MANIFEST).exists() else None


class IndexWriter:
    """An index's vectors. The manifest commits the shards, so a stop loses only the one in progress.

    Every process of a launch makes the same calls. They divide the embedding, and the main one writes.
    """

    def __init__(self, folder: ShardedFolder, model: IndexModel) -> None:
        self.folder, self.model = folder, model
        self.manifest = read_manifest(folder.path) if (folder.path / MANIFEST).exists() else new_manifest()
        self.photos, self.texts = (Shelf(folder.path, kind, self.manifest, mend=True) for kind in ("photos", "texts"))
        is_begun, is_fitted = bool(self.manifest["photos"]), model.shortlist.is_fitted
        could_be_its_model = is_fitted or self.manifest["model"] == FITTED_MODEL
        if is_begun and not (could_be_its_model and model.answers_like(self.manifest["probe"])):
            raise UserError(
                f"{folder.path} was made with another model than {model.name}. Give that model, or a new --output-dir."
            )
        self.records = Records.read(folder.path, self.manifest, [self.photos, self.texts])
        if not is_begun and not model.answers_like(self.manifest["probe"]):
            self.texts.shards = []  # another model's, from a run that stopped before the photos
        if not is_begun or (is_fitted and self.manifest["model"] != FITTED_MODEL):
            is_path = os.path.exists(model.name) and not is_starter_name(model.name)
            place = os.path.abspath(model.name) if is_path else versioned(model.name)
            self.manifest |= {"model": place, "model_relative": relative_place(place, folder.path)}
            self.manifest["probe"] = model.answers
        self._rows: Shard | None = None
        with suppress(UserError):
            if name := self.manifest.get("rows"):
                self._rows = Shard(folder.path / Path(name).name, self.manifest["checksums"].get(name))
        self.save_records()  # before the store changes, by which format 1's keys tell their photos

    def save_records(self) -> None:
        def save() -> None:
            table = self.records.table()
            if not (self._rows and self._rows.table.equals(table)):
                self._rows = self.folder.write("rows", table.schema, table.to_batches(SHARD_ROWS))
            self._commit()

        on_main(save)

    def use_shortlist(self, texts: Iterable[Entry], store: RegionStore, has_new_texts: bool) -> None:
        """A model without a shortlist gets one fitted to the index's pairs, and again when a table changes them."""
        if self.model.shortlist.is_fitted and not self.manifest.get("refitting"):
            return
        contents = store.fingerprints()

        def pairs_of(entries: Iterable[Entry]) -> list[tuple[str, str, str | None]]:
            return sorted((entry["image"], entry["text"], contents.get(entry["image"])) for entry in entries)

        pairs, fitted = pairs_of(texts), self.folder.path / FITTED_MODEL
        fitted_to = self.manifest.get("fitted_to", digest(pairs_of(self.texts.each_entry())))
        if self.manifest["model"] != FITTED_MODEL or not fitted_to or (has_new_texts and fitted_to != digest(pairs)):
            from ..training.starting import fit_shortlist  # it brings Trainer, which takes seconds to import

            logger.info("%s has no shortlist, so one is fitted to the index's %d pairs.", self.model.name, len(pairs))
            self.manifest |= {"refitting": True, "fitted_to": None}
            on_main(self._commit)
            rows = [{"image": key, "text": text} for key, text, _ in pairs]
            fit_shortlist(self.model.name, rows, fitted, regions=store, overwrite=True)
            self.manifest["fitted_to"] = digest(pairs)
        self.model = IndexModel(fitted)
        self.manifest |= {"model": FITTED_MODEL, "model_relative": None, "probe": self.model.answers}

    def embed(self, photos: Mapping[str, Entry], texts: Mapping[str, Entry], store: RegionStore) -> None:
        """Leave exactly these entries in the index."""
        counts = store.catalog["num_regions"].to_numpy()

        def photo_arrays(keys: list[str]) -> Arrays:
            rows = [store.row_of(key) for key in keys]
            return self.model.kept_of(lambda place: store.read_row(rows[place]), counts[rows])

        fit, embedded = self.manifest.get("fitted_to", ""), dict[str, tuple[Shard, int]]()
        for shard in self.texts.shards:  # a text whose photo was renamed, or got other columns, keeps its vector
            rows = zip(shard.table["fields"].to_pylist(), shard.table["fingerprint"].to_pylist(), strict=True)
            for row, (fields, fingerprint) in enumerate(rows):
                if fingerprint == _fingerprint(fields, None, fit):
                    embedded[json.loads(fields)["text"]] = shard, row

        def text_arrays(keys: list[str]) -> Arrays:
            wanted = [texts[key]["text"] for key in keys]
            new = list(dict.fromkeys(text for text in wanted if text not in embedded))
            made = dict(zip(new, self.model.text_vectors(new).float().numpy() if new else (), strict=True))
            vectors = [made[t] if t in made else vectors_of(embedded[t][0])[embedded[t][1]] for t in wanted]
            return {"vector": np.stack(vectors)}

        self._update(self.texts, texts, {}, text_arrays)
        contents = {key: content + self.model.perception for key, content in store.fingerprints().items()}
        self._update(self.photos, photos, contents, photo_arrays)
        self.finish()

    def finish(self) -> None:
        self.manifest.pop("refitting", None)
        on_main(self._commit)

    def _update(
        self,
        shelf: Shelf,
        entries: Mapping[str, Entry],
        contents: Mapping[str, str],
        embed: Callable[[list[str]], Arrays],
    ) -> None:
        fields, fit = {key: json.dumps(entry) for key, entry in entries.items()}, self.manifest.get("fitted_to", "")
        prints = {key: _fingerprint(row, contents.get(key), fit) for key, row in fields.items()}
        known = shelf.by_key("fingerprint")
        stale = [key for key in fields if known.get(key) != prints[key]]

        def add(keys: list[str], arrays: Arrays) -> None:
            rows = {"key": keys, "fingerprint": [prints[key] for key in keys], "fields": [fields[key] for key in keys]}
            shelf.add(self.folder, rows, arrays)
            self._commit()

        logger.info("Embedding %d %s; %d are unchanged.", len(stale), shelf.kind, len(fields) - len(stale))
        for start in range(0, len(stale), SHARD_ROWS):
            keys = stale[start : start + SHARD_ROWS]
            with stops_deferred():
                on_main(partial(add, keys, embed(keys)))
        on_main(lambda: shelf.remove(self.folder, known.keys() - fields.keys()))

    def _commit(self) -> None:
        earlier, shelves = [*self.manifest["photos"], *self.manifest["texts"]], (self.photos, self.texts)
        self.manifest |= {shelf.kind: [shard.path.name for shard in shelf.shards] for shelf in shelves}
        earlier += self.manifest.pop("codes", {}).values()
        self.manifest |= {"format_version": FORMAT_VERSION, "rows": self._rows and self._rows.path.name}
        files = filter(None, [self._rows, *(shard for shelf in shelves for shard in shelf.shards)])
        self.manifest["checksums"] = {shard.path.name: shard.checksum for shard in files}
        self.folder.commit({MANIFEST: self.manifest}, self.manifest["checksums"], [Path(name).name for name in earlier])


def _fingerprint(fields: str, content: str | None, fit: str) -> str:
    return joined_digest(fields.encode(), f"{content}{fit}".encode())
