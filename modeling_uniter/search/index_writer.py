"""Keeping an index's vectors fresh. The manifest commits the shards, so a stop loses only the one in progress."""

import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from ..checkpoints.starter import is_starter_name, versioned
from ..data.digests import joined_digest
from ..data.shards import FORMAT_VERSION, Shard, ShardedFolder
from ..data.store import RegionStore
from ..runtime.errors import UserError
from ..runtime.identity import digest, relative_place
from ..runtime.processes import on_main, stops_deferred
from ..tasks.ranking import Arrays
from .index_files import FITTED_MODEL, MANIFEST, SHARD_ROWS, Entry, Shelf, new_manifest, read_manifest, vectors_of
from .index_model import IndexModel
from .index_rows import Records

logger = logging.getLogger(__name__)


class IndexWriter:
    """Every process of a launch makes the same calls. They divide the embedding, and the main one writes."""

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
