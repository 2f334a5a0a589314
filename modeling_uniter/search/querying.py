"""`uniter search` as a class."""

import logging
import os
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from html import escape
from itertools import count as numbers_from
from pathlib import Path
from typing import NamedTuple, TypedDict, Unpack

import numpy as np
import torch

from ..data.keys import find_key
from ..data.photo_finder import PhotoFinder
from ..data.photo_sources import PhotoSources
from ..data.photos import image_key, photo_file
from ..data.store import RegionStore
from ..data.table_photos import Photos
from ..inference.opening import Model
from ..inference.pages import page_file, picture, picture_or_reason, write_page
from ..inference.records import carrying
from ..processing.photo import decoded_text, read_photo
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from .filters import Filters, Where
from .gallery import Hit, gallery
from .index_files import REGIONS, Entry, Scored, Shelf, read_manifest
from .index_model import Pair, find_model
from .matches import likeness_match
from .ordering import Ordered, order, shortlist_length
from .pointing import Found, point
from .query_files import read_queries

logger = logging.getLogger(__name__)

MOST_HITS = 1000
RELEASED_EVERY = 2  # queries of a large index, whose pages would otherwise fill the process


class IndexedKey(str):
    """The key of an indexed photo, which is never taken for a path."""


class Options(TypedDict, total=False):
    top_k: int
    rerank: bool
    where: Where | None
    min_match: float


class Candidates(NamedTuple):
    """Best first. `copies` has, for each, the keys of the other files with the same content."""

    scores: torch.Tensor
    entries: list[Entry]
    vectors: list[torch.Tensor]
    copies: list[list[str]]


class SearchIndex:
    """A folder written by `build_index`, memory-mapped, with the model that made it.

    Args:
        path: The folder.
        model: Where that model is now, if it has moved, or the pair that `load_model` returns. Any other is refused.
    """

    def __init__(self, path: PathLike, model: Model | None = None) -> None:
        self.path, self._manifest = Path(path), read_manifest(Path(path))
        self._photos, self._texts = (Shelf(self.path, kind, self._manifest) for kind in ("photos", "texts"))
        if not len(self._photos) or self._manifest.get("refitting"):
            raise UserError(f"{path} is unfinished: its photos are not embedded yet. Run `uniter index` again.")
        self.store, self.model = RegionStore(self.path / REGIONS), find_model(self.path, self._manifest, model)
        self._filters = {shelf: Filters(shelf, lambda: self._sources.places) for shelf in (self._photos, self._texts)}
        self._asked = numbers_from(1)
        self.report: dict[str, object] = {}  # what `build_index` extracted, removed and left out

    @property
    def num_photos(self) -> int:
        return len(self._photos)

    @property
    def num_texts(self) -> int:
        return len(self._texts)

    def search(
        self,
        text: str | None = None,
        image: object = None,
        *,
        like: object = None,
        top_k: int = 10,
        rerank: bool = True,
        where: Where | None = None,
        min_match: float = 0.0,
        html: PathLike | None = None,
        images: Photos | None = None,
    ) -> list[Hit]:
        """The photos that fit a text or look like a photo, or the texts that fit a photo, best first.

        A hit has `image`, `score`, `match`, `boxes`, `copies`, and its table row's `text` and other columns.

        Args:
            text: A sentence.
            image: A photo, its `Regions`, or the key of an indexed photo, to find texts for.
            like: The same, to find similar photos for. It is not among its own hits.
            top_k: The number of hits.
            rerank: Let the joint model re-rank the shortlist, where the checkpoint gives it any weight.
            where: Search only the rows that pass, such as `{"colour": ["red", "blue"], "folder": "2024"}`.
            min_match: Leave out hits whose `match`, the probability that they fit, is lower.
            html: A file to write the hits to as a gallery.
            images: The folders or archives with the gallery's photos, if they are not where they were extracted.
        """
        if sum(query is not None for query in (text, image, like)) != 1:
            raise UserError("Give either one sentence as the text, or one photo.")
        _check(text, top_k, min_match)
        if image is not None and not self.num_texts:
            raise UserError(
                f"{self.path} has no texts for a photo to find. Add a table with `uniter index --data`, or find "
                f"similar photos with --like."
            )
        file = None if html is None else page_file(html, "search")
        allowed = self._filters[self._photos if image is None else self._texts].allowed(where)
        key, photo = self._key_or_photo(like if image is None else image)
        if text is not None:
            hits = self._photos_for(text, top_k, rerank, allowed, min_match)
        else:
            regions = self._regions_of(photo) if key is None else self.store[key]
            if like is None:
                hits = self._texts_for(regions, top_k, rerank, allowed, min_match)
            else:
                hits = self._photos_like(regions, key or self._key_of_file(like), top_k, allowed, min_match)
        if file:
            with self.photo_finder(images) as finder:
                shown = picture_or_reason(finder.read, key) if key else ""
                shown = shown if photo is None or isinstance(photo, Regions) else picture(photo, "The query")
                title = text or ("Texts that fit this photo" if like is None else "Photos like this one")
                write_page(file, title, shown + gallery(hits, finder.read, self.store))
        if self._photos.codes and not next(self._asked) % RELEASED_EVERY:
            for shard in (*self.store.shards, *self._photos.shards):
                shard.release()
        return hits

    def search_many(
        self,
        queries: PathLike | Iterable[str],
        *,
        html: PathLike | None = None,
        images: Photos | None = None,
        **options: Unpack[Options],
    ) -> list[list[Hit]]:
        """The hits of each text, as `search` gives them.

        Args:
            queries: Sentences, or a file with one on each line, or a table with the column `text` or `query`.
            html, images: As for `search`. One page has every query's gallery.
            options: `top_k`, `rerank`, `where` and `min_match`, as for `search`.
        """
        texts = read_queries(queries) if isinstance(queries, str | os.PathLike) else list(queries)
        file = None if html is None else page_file(html, "search", [queries])
        found = [self.search(text, **options) for text in texts]
        if file:
            with self.photo_finder(images) as finder:
                galleries = (gallery(hits, finder.read, self.store) for hits in found)
                parts = (f"<h2>{escape(text)}</h2>{its}" for text, its in zip(texts, galleries, strict=True))
                write_page(file, f"{len(texts)} queries", "\n".join(parts))
        return found

    def photo_finder(self, images: Photos | None = None) -> PhotoFinder:
        return PhotoFinder([self._sources], images, self._manifest["sources"])

    def _photos_for(self, text: str, top_k: int, rerank: bool, allowed: np.ndarray | None, least: float) -> list[Hit]:
        length, vector = shortlist_length(self.model, top_k, rerank), self.model.text_vector(text)
        if not (found := self._shortlist(self._photos, vector, length, allowed)).entries:
            return []
        pair_at = cache(lambda place: Pair(text, vector, self.store[found.entries[place]["image"]]))
        best = order(self.model, found.scores, pair_at, top_k, rerank).cut(least, top_k)
        boxes = point(self.model, text, vector, [pair_at(place).photo for place, _, _ in best])
        return [_hit(found, *hit, its) for hit, its in zip(best, boxes, strict=True)]

    def _texts_for(
        self, photo: Regions, top_k: int, rerank: bool, allowed: np.ndarray | None, least: float
    ) -> list[Hit]:
        length = shortlist_length(self.model, top_k, rerank)
        if not (found := self._shortlist(self._texts, self.model.photo_vector(photo), length, allowed)).entries:
            return []
        pairs = [Pair(entry["text"], one, photo) for entry, one in zip(found.entries, found.vectors, strict=True)]
        ordered = order(self.model, found.scores, pairs.__getitem__, top_k, rerank)
        return [_hit(found, *hit, []) for hit in ordered.cut(least, top_k)]

    def _photos_like(
        self, photo: Regions, own_key: str | None, top_k: int, allowed: np.ndarray | None, least: float
    ) -> list[Hit]:
        found = self._shortlist(self._photos, self.model.photo_vector(photo), top_k, allowed, own_key or "")
        is_aligned = self.model.network.config.is_aligned
        matches = likeness_match(found.scores) if is_aligned else found.scores.clamp(0, 1)
        ordered = Ordered(list(range(len(matches))), found.scores.tolist(), matches.tolist())
        return [_hit(found, *hit, []) for hit in ordered.cut(least, top_k)]

    @cached_property
    def _sources(self) -> PhotoSources:
        return PhotoSources(self.path / REGIONS)

    def _shortlist(
        self, shelf: Shelf, query: torch.Tensor, count: int, allowed: np.ndarray | None, like: str | None = None
    ) -> Candidates:
        """The best rows whose photos have not been deleted, with a photo's copies as one.

        `like` says that the query is a photo of the shelf's own kind, and names it if it is indexed.
        """
        depth = count + 2  # one more than is wanted shows that the last has all its copies
        while True:
            found = shelf.best(query, depth, allowed, by_distance=like is not None)
            keys = {row.entry["image"] for row in found}
            deleted = {key for key in keys if key not in self.store}.union(self._sources.deleted(keys))
            groups: dict[object, list[Scored]] = {}
            for place, row in enumerate(found):
                if (key := row.entry["image"]) not in deleted and key != like:
                    same = self.store.photo_of(key) if shelf is self._photos else place
                    groups.setdefault(same, []).append(row)
            if len(groups) > count or len(found) < depth:
                break
            depth *= 2
        if deleted:
            logger.warning("Left out %d deleted photos. `uniter index` removes them for good.", len(deleted))
        kept = list(groups.values())[:count]
        members = [sorted((row.entry for row in group), key=_precedence) for group in kept]
        copies = [[entry["image"] for entry in entries[1:]] for entries in members]
        scores, vectors = torch.tensor([group[0].score for group in kept]), [group[0].vector for group in kept]
        return Candidates(scores, [entries[0] for entries in members], vectors, copies)

    def _key_or_photo(self, image: object) -> tuple[str | None, object]:
        """A file of that name beats an indexed photo."""
        if isinstance(image, IndexedKey):
            return image, None
        if isinstance(image, str | os.PathLike) and not os.path.isfile(image) and decoded_text(image) is None:
            return find_key(image, self.store, f"There is no such file, and {self.path}"), None
        return None, image if image is None or isinstance(image, Regions) else read_photo(image)

    def _key_of_file(self, image: object) -> str | None:
        if not isinstance(image, str | os.PathLike) or not os.path.isfile(image):
            return None
        parts = image_key(photo_file(image).origin).split("/")
        keys = ("/".join(parts[start:]) for start in range(len(parts)))
        files = {key: Path(self._sources.places.get(key, "/"), key) for key in keys if key in self.store}
        return next((key for key, file in files.items() if os.path.isfile(file) and file.samefile(image)), None)

    def _regions_of(self, image: object) -> Regions:
        regions = image if isinstance(image, Regions) else self.model.extractor()(image)
        self.model.processor(regions=regions)  # refuses another extractor's
        if regions.features.shape[1] != self.store.feature_size:
            raise UserError(f"The index takes features of width {self.store.feature_size}, and these have another.")
        return regions


def _check(text: object, top_k: int, min_match: float) -> None:
    if text is not None and not (isinstance(text, str) and text.strip()):
        raise UserError("Give either one sentence as the text, or one photo.")
    if not 1 <= top_k <= MOST_HITS:
        raise UserError(f"The number of hits must be between 1 and {MOST_HITS}, not {top_k}.")
    if not 0 <= min_match <= 1:
        raise UserError(f"The least match is a probability between 0 and 1, such as 0.5, not {min_match}.")


def _precedence(entry: Entry) -> tuple[bool, int, str]:
    """Among copies, one with a table's row stands for all, and then the one with the plainest name."""
    return not (entry["fields"] or "text" in entry), len(entry["image"]), entry["image"]


def _hit(found: Candidates, place: int, score: float, match: float, boxes: Sequence[Found]) -> Hit:
    entry = found.entries[place]
    own = {name: value for name, value in entry.items() if name != "fields"}
    own |= {"score": score, "match": match, "boxes": boxes, "copies": found.copies[place]}
    return carrying(own, entry["fields"])
