"""`uniter index` as a function: it keeps an index's region stores and its vectors up to date."""

import json
import logging
import os
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np

from ..checkpoints.starter import STARTER, is_starter_name, versioned
from ..data.digests import Traits, copy_digest, is_edit, joined_digest, photo_digest, stored_digest
from ..data.extraction import ExtractionReport, StoreWriter, extract_photos
from ..data.keys import match_places
from ..data.photos import SOURCES, SOURCES_OF_FORMAT_1, PhotoSources, Sighting, open_photos, photo_file
from ..data.shards import FORMAT_VERSION, ShardedFolder
from ..data.store import MANIFEST as STORE_MANIFEST
from ..data.store import RegionSource, RegionStore
from ..data.store import read_manifest as read_store_manifest
from ..data.table_photos import Photos, extract_named, index_of
from ..data.tables import TableSource, as_tables, is_embedded
from ..inference.opening import RegionsLike, open_regions
from ..processing.extractor_base import Device, require_same_extractor
from ..processing.graphs import use_runtime
from ..processing.regions import Regions
from ..runtime.errors import MISTAKES, UserError
from ..runtime.files import PathLike, digest, relative_place
from ..runtime.processes import on_main, stops_deferred
from ..tasks.ranking import Arrays
from .index_files import FITTED_MODEL, GONE, MANIFEST, REGIONS, SHARD_ROWS, Entry, Reader, Shelf, read_manifest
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
    given = None if data is None else Given(as_tables(data, split, columns, None, encoding))
    source, has_texts = open_regions(_stores_of(regions)), given is not None and not given.examples.is_empty("text")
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
        if source is not None:
            photos.copy(source, given, bool(split), records.former_photos())
        elif images and not split:
            photos.extract_all(images, shard)
        if source is None and given:
            photos.extract_named(given, images, bool(split), records.former_photos())
        present = photos.present(prune)
        counts = records.follow(present, photos.is_edit)
        for other in filter(None, map(index_of, source.parts() if source else ())):
            records.adopt(Records.read(other, read_manifest(other)))
        if given:
            records.add(given, photos.keys_named(given, present, records.former_photos()))
        if prune:
            counts["pruned"] = records.prune(lambda: on_main(photos.unseen))
        writer.update(present, has_texts)
        on_main(lambda: photos.set_aside(present, records.gone()))
    if counts["removed"] and not prune:
        logger.info("%d photos are gone. They come back with their rows, until --prune.", counts["removed"])
    index = SearchIndex(output_dir, writer.model.pair)
    on_main(lambda: writer.prepare_searches(index.store))
    index.report = {"extracted": photos.report.extracted} | counts | photos.report.left_out()
    return index


def _stores_of(regions: RegionsLike) -> RegionsLike:
    """An index stands for the store inside it, and a folder of indexes for all of theirs."""
    if isinstance(regions, str | os.PathLike):
        indexes = [*Path(regions).glob(MANIFEST)] or sorted(Path(regions).glob(f"*/{MANIFEST}"))
        return [manifest.parent / REGIONS for manifest in indexes] or regions
    return list(map(_stores_of, regions)) if isinstance(regions, list | tuple) else regions


def _opened(path: Path) -> RegionStore | None:
    return RegionStore(path) if (path / STORE_MANIFEST).exists() else None


class IndexPhotos:
    """An index's region stores: one of the photos that are present, and one of those that may come back.

    Every process of a launch makes the same calls. They divide the extracting, and the main one writes the rest.
    """

    def __init__(self, index: Path, model: IndexModel, places_of_format_1: Collection[str]) -> None:
        self.path, self._gone_path, self.model, self.report = index / REGIONS, index / GONE, model, ExtractionReport()
        self._earlier, self._gone = _opened(self.path), _opened(self._gone_path)  # their maps outlive replaced rows
        self._renamed: dict[str, str] = {}  # the keys of the photos that were given under other names
        on_main(lambda: self._trace(places_of_format_1))  # it also waits until every process has opened them

    def _keys(self) -> list[str]:
        return on_main(lambda: list(_opened(self.path) or ()))

    def copy(self, source: RegionSource, given: Given | None, only_named: bool, former: Collection[str]) -> None:
        """Re-ranking reads regions, and a copy keeps the index whole when the store moves or changes."""
        wanted: Container[str] = source
        if given:  # a wrong name is refused before anything changes
            named = given.keys_among(dict.fromkeys([*source, *self._keys()]), former, {}, source.name)
            given.require_own(named, source, source.name)
            wanted = set(named.values()) if only_named else source
        require_same_extractor(self.model.processor.extractor, source.extractor, self.model.name, source.name)
        for part in source.parts():
            if part.feature_size != (width := self.model.network.config.region_feature_size):
                raise UserError(f"{part.name} has features of width {part.feature_size}, but the model takes {width}.")
        for part in source.parts():
            self._renamed |= on_main(partial(self._copy, part, [key for key in part if key in wanted]))

    def _copy(self, source: RegionSource, keys: list[str]) -> dict[str, str]:
        rows = np.array([source.row_of(key) for key in keys], np.int64)
        photos = dict(zip(keys, source.photo_digests(rows).to_pylist(), strict=True))
        place, files = str(Path(source.name).resolve() / STORE_MANIFEST), {}
        if isinstance(source, RegionStore) or os.path.exists(source.name):
            files = {key: Sighting(place, key, photo=photos[key]) for key in keys}
        if index := index_of(source):  # a store's photos may be deleted, but not an index's
            seen = PhotoSources(index / REGIONS).files_of(keys)
            files |= {key: its[0]._replace(photo=photos[key]) for key, its in seen.items()}
        with StoreWriter(self.path, source.extractor, source.class_names) as writer:
            aliases = writer.admit(files, {})
            for name in keys:
                key, regions, traits = aliases.get(name, name), source[name], source.traits(name)
                if not self._has(key, photos[name], regions, traits):
                    writer.add(key, regions, copy_digest(regions), source.is_annotated(name), photos[name], traits)
        return aliases

    def _has(self, key: str, photo: str, regions: Regions, traits: Traits) -> bool:
        if not (store := self._earlier) or key not in store or store.photo_of(key) != photo:
            return False
        return stored_digest(store[key]) == stored_digest(regions) and traits in (store.traits(key), Traits())

    def extract_all(self, images: Photos, shard: str | None) -> None:
        extractor = self.model.extractor()
        self.report = extract_photos(images, self.path, extractor, shard=shard, shared=True, spare=self._gone)
        self._renamed |= self.report.aliases

    def extract_named(self, given: Given, images: Photos | None, afresh: bool, former: Collection[str]) -> None:
        """Extract the photos that the tables hold or name by their paths and, `afresh`, those named in `images`."""
        names, renamed, folders = given.names, self._renamed, given.examples.folders
        files = {name: [up / name for up in folders if os.path.isfile(up / name)] for name in names}
        known = [*self._keys(), *former, *self.report.skipped]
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

    def present(self, prune: bool) -> dict[str, str]:
        """The photo under each key whose file is there. Those of an unplugged drive stay, unless they are elsewhere."""

        def look() -> dict[str, str]:
            photos = store.photos() if (store := _opened(self.path)) else {}
            gone, away = PhotoSources(self.path).missing(photos)
            at_hand = {photo for key, photo in photos.items() if key not in gone and key not in away}
            gone.update(key for key in away if prune or photos[key] in at_hand)
            return {key: photo for key, photo in photos.items() if key not in gone}

        if not (present := on_main(look)):
            raise UserError(
                f"None of the photos of {self.path.parent} is where it was. Give their place with --images."
            )
        return present

    def keys_named(self, given: Given, present: Collection[str], former: Collection[str]) -> dict[str, str]:
        """The key for each name in the tables. It may be that of a photo that is gone, or cannot be read."""
        keys = given.keys_among(present, [*former, *self._keys(), *self.report.skipped], self._renamed, "the index")
        guessed = {name: key for name, key in keys.items() if key != self._renamed.get(name, name)}
        given.require_own(guessed, RegionStore(self.path), "the index")
        return keys

    @cached_property
    def _holders(self) -> dict[str, tuple[RegionStore, str]]:
        """For each photo that the index has or had, a store and its key there."""
        stores = filter(None, (self._gone, self._earlier, _opened(self.path)))
        return {photo: (store, key) for store in stores for key, photo in store.photos().items()}

    def is_edit(self, earlier: str, later: str) -> bool | None:
        held = [self._holders[photo] for photo in (earlier, later) if photo in self._holders]
        return is_edit(*(store.traits(key) for store, key in held)) if len(held) == 2 else None

    def unseen(self) -> set[str]:
        """The photos of the files in the index's folders that it has not read: a renamed one is not to be forgotten."""
        files = [file for its in PhotoSources(self.path).files.values() for file in its]
        read, photos = {file._replace(photo=None) for file in files if file.photo}, set()
        for source in filter(os.path.isdir, {file.source for file in files}):
            with suppress(*MISTAKES), open_photos(source) as listed:
                for file in (file for key, file in listed.items() if Sighting.of(key, file) not in read):
                    with suppress(OSError):
                        photos.add(photo_digest(file()))
        return photos

    def set_aside(self, present: Container[str], gone: set[str]) -> None:
        """Leave only the `present` keys in the store, and only the `gone` photos in the other."""
        if gone or self._gone:
            self._keep_gone(gone)
        self._holders, self._earlier, self._gone = {}, None, None  # Windows deletes no mapped shard
        if absent := [key for key in RegionStore(self.path) if key not in present]:
            with StoreWriter(self.path, None, None) as writer:
                writer.remove(absent)

    def _keep_gone(self, gone: set[str]) -> None:
        manifest = read_store_manifest(self.path)
        with StoreWriter(self._gone_path, manifest["extractor"], manifest["class_names"]) as writer:
            writer.remove(writer.fingerprints.keys() - gone)
            for photo in (gone - writer.fingerprints.keys()) & self._holders.keys():
                store, key = self._holders[photo]
                writer.add(photo, store[key], None, store.is_annotated(key), photo, store.traits(key))

    def _trace(self, places: Collection[str]) -> None:
        """Find each photo of an index that lists only the places of them all, the latest first."""
        is_traced = (self.path / SOURCES).exists() or (self.path / SOURCES_OF_FORMAT_1).exists()
        if is_traced or not (places and (store := self._earlier)):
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
            writer.sources.files.update({key: [file] for key, file in files.items()})


class IndexWriter:
    """An index's records and vectors. The manifest commits the shards, so a stop loses only the one in progress.

    Every process of a launch makes the same calls. They divide the embedding, and the main one writes.
    """

    def __init__(self, folder: ShardedFolder, model: IndexModel) -> None:
        self.folder, self.model = folder, model
        self.manifest = read_manifest(folder.path, or_new=True)
        is_begun, is_same = bool(self.manifest["photos"]), model.answers_like(self.manifest["probe"])
        is_fitted, has_own_model = model.shortlist.is_fitted, self.manifest["model"] == FITTED_MODEL
        if is_begun and not (is_same and (is_fitted or has_own_model)):
            raise UserError(
                f"{folder.path} was made with another model than {model.name}. Give that model, or a new --output-dir."
            )
        if not is_begun or (is_fitted and not has_own_model):
            is_path = os.path.exists(model.name) and not is_starter_name(model.name)
            place = os.path.abspath(model.name) if is_path else versioned(model.name)
            relative = relative_place(place, folder.path)
            self.manifest |= {"model": place, "model_relative": relative, "probe": model.answers}
        self.photos, self.texts = (Shelf(folder.path, kind, self.manifest, mend=True) for kind in ("photos", "texts"))
        self.records = Records.read(folder.path, self.manifest, [self.photos, self.texts])
        self.photos.drop_damaged()
        self.texts.drop_damaged()
        if not is_same:
            self.texts.shards = []  # another model's, from a run that stopped before the photos
        on_main(self._save_records)  # before the store changes, by which format 1's keys tell their photos

    def update(self, present: Collection[str], has_new_texts: bool) -> None:
        """Save the records, and leave exactly their entries on the shelves."""
        on_main(self._save_records)
        store, (photos, texts) = RegionStore(self.folder.path / REGIONS), self.records.entries()
        if not self.model.shortlist.is_fitted or self.manifest.get("refitting"):
            self._fit_shortlist(texts.values(), store, has_new_texts)
        self._embed_texts(texts)
        contents = {key: content + self.model.perception for key, content in store.fingerprints().items()}
        self._embed(self.photos, {key: photos[key] for key in present}, contents, partial(self.model.kept_of, store))
        self.manifest.pop("refitting", None)
        on_main(self._commit)

    def prepare_searches(self, store: RegionStore) -> None:
        """Make the graphs now, so that the first search is quick. Without the text tower's files, that one does."""
        if self.model.has_steps:
            with suppress(OSError):
                self.model.reader(Reader.note_of(self.folder.path, self.manifest, None, store.extractor))

    def _fit_shortlist(self, texts: Iterable[Entry], store: RegionStore, has_new_texts: bool) -> None:
        """A model without one gets one fitted to the index's pairs, and again when a table changes them."""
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
        self.model = IndexModel(fitted, self.model.network.device)
        self.manifest |= {"model": FITTED_MODEL, "model_relative": None, "probe": self.model.answers}

    def _embed_texts(self, entries: Mapping[str, Entry]) -> None:
        """A text whose photo was renamed, or got other columns, keeps its vector, unless that is of an earlier fit."""
        earlier = cache(self.texts.vectors_by_text)  # read only if a text has changed, and before the shelf does

        def embed(keys: list[str]) -> Arrays:
            kept = {} if self.manifest.get("refitting") else earlier()
            texts = [entries[key]["text"] for key in keys]
            new = list(dict.fromkeys(text for text in texts if text not in kept))
            made = dict(zip(new, self.model.text_vectors(new) if new else (), strict=True))
            return {"vector": np.stack([kept[text] if text in kept else made[text] for text in texts])}

        self._embed(self.texts, entries, {}, embed)

    def _embed(
        self,
        shelf: Shelf,
        entries: Mapping[str, Entry],
        contents: Mapping[str, str],
        embed: Callable[[list[str]], Arrays],
    ) -> None:
        """Those entries that are new, or whose fields, `contents` or shortlist have changed."""
        fields, fit = {key: json.dumps(entry) for key, entry in entries.items()}, self.manifest.get("fitted_to", "")
        prints = {key: joined_digest(fields[key].encode(), f"{contents.get(key)}{fit}".encode()) for key in fields}
        known = dict(zip(shelf.column("key").to_pylist(), shelf.column("fingerprint").to_pylist(), strict=True))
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

    def _save_records(self) -> None:
        self.manifest["rows"] = self.records.save(self.folder)
        self._commit()

    def _commit(self) -> None:
        earlier = [*self.manifest["photos"], *self.manifest["texts"], *self.manifest.pop("codes", {}).values()]
        self.manifest |= {
            shelf.kind: [shard.path.name for shard in shelf.shards] for shelf in (self.photos, self.texts)
        }
        shards = filter(None, [self.records.shard, *self.photos.shards, *self.texts.shards])
        checksums = {shard.path.name: shard.checksum for shard in shards}
        self.manifest |= {"format_version": FORMAT_VERSION, "checksums": checksums}
        self.folder.commit({MANIFEST: self.manifest}, checksums, [Path(name).name for name in earlier])
