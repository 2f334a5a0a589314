"""`uniter search` as a class."""

import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from html import escape
from itertools import count as numbers_from
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.columns import TEXT
from ..data.digests import photo_digest
from ..data.keys import find_key
from ..data.photo_sources import PhotoFinder, PhotoSources, Sighting
from ..data.photos import photo_file, photo_key
from ..data.store import RegionStore
from ..data.table_photos import Photos
from ..data.tables import read_list
from ..inference.opening import Model
from ..inference.pages import page_file, picture, picture_or_reason, write_page
from ..inference.records import carrying
from ..processing.extractor_base import Device
from ..processing.graphs import READ_CHARACTERS, use_runtime
from ..processing.photo import decoded_text, read_photo
from ..processing.regions import Regions
from ..runtime.errors import MISTAKES, UserError
from ..runtime.files import PathLike
from ..runtime.identity import file_stamp
from ..tasks.ranking import POOL, Query, highest, log_odds, pool_size, sigmoid
from ..tasks.ranking_steps import photo_arrays
from .filters import Filters, Selection, Where
from .gallery import EVEN_MATCH, Found, Hit, gallery
from .index_files import REGIONS, Entry, Shelf, joined, read_manifest
from .index_model import find_model
from .other_models import Pairs, depth_of, judged, point

logger = logging.getLogger(__name__)

MOST_HITS = 1000
POINTED_AT_ONCE = 32
LIKENESS_ODDS = (13.06, -10.89)  # of a cosine and 1: that a caption of one photo fits the other
SURE_BOX = 0.7  # where DETR's counts are most often those that people drew
NO_FILE = "have no file of their own that is as it was indexed"
RELEASED_FROM, RELEASED_EVERY = (
    50_000,
    2,
)  # photos and queries of a large index, whose pages would otherwise fill the process


class IndexedKey(str):
    """The key of an indexed photo, which is never taken for a path."""


class Options(TypedDict, total=False):
    top_k: int | None
    rerank: bool
    where: Where | None
    min_match: float | None
    copy_to: PathLike | None
    paths: bool


class Asked(NamedTuple):
    top_k: int | None  # None for all that reach `least`
    least: float
    rerank: bool
    allowed: Selection | None
    but: str | None  # the key of the query's own photo

    def among(self, shelf: Shelf) -> int:
        return int(self.allowed.entries.sum()) if self.allowed else len(shelf)

    def best(self, values: np.ndarray, count: int) -> np.ndarray:
        """The rows that pass the filters and have the highest values, in that order."""
        if not self.allowed:
            return highest(values, count)
        rows = np.flatnonzero(self.allowed.entries)
        return rows[highest(values[rows], count)]


class Judged(NamedTuple):
    """Rows of a shelf, best first."""

    rows: np.ndarray
    scores: np.ndarray
    matches: np.ndarray


Judge = Callable[[int], Judged]  # gives so many rows, or all that there are


class SearchIndex:
    """A folder written by `build_index`, memory-mapped, with the model that made it.

    Args:
        path: The folder.
        model: Where that model is now, if it has moved, or the pair that `load_model` returns. Any other is refused.
        device, runtime: As for `build_index`.
    """

    def __init__(
        self, path: PathLike, model: Model | None = None, *, device: Device = None, runtime: str | None = None
    ) -> None:
        use_runtime(runtime)
        self.path, self._manifest = Path(path), read_manifest(Path(path))
        self._photos, self._texts = (Shelf(self.path, kind, self._manifest) for kind in ("photos", "texts"))
        if not len(self._photos) or self._manifest.get("refitting"):
            raise UserError(f"{path} is unfinished: its photos are not embedded yet. Run `uniter index` again.")
        self.store, self.model = RegionStore(self.path / REGIONS), find_model(self.path, self._manifest, model, device)
        self.model.go_on_with(self.store.extractor)
        settings = self.store.extractor or {}
        sure = max(float(str(settings.get("threshold", 0))), SURE_BOX * (settings.get("name") == "aligned"))
        known = self.store.table, self.store.class_names or [], sure, lambda: self._sources
        self._filters = {shelf: Filters(shelf, *known) for shelf in (self._photos, self._texts)}
        self._asked, self._known_gone = numbers_from(1), set[str]()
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
        top_k: int | None = 10,
        rerank: bool = True,
        where: Where | None = None,
        min_match: float | None = None,
        html: PathLike | None = None,
        images: Photos | None = None,
        copy_to: PathLike | None = None,
        paths: bool = False,
    ) -> list[Any]:
        """The photos that fit a text or look like a photo, or the texts that fit a photo, best first.

        A hit has `image`, `path`, `score`, `match`, `boxes`, `copies`, and its rows' `text` and other columns. With
        `where` alone, the hits are the photos that pass, in the order of their keys.

        Args:
            text: A sentence.
            image: A photo, its `Regions`, or the key of an indexed photo, to find texts for.
            like: The same, to find similar photos for. It is not among its own hits. It may come with a `text`.
            top_k: The number of hits, or None for all that reach `min_match`, which is then 0.5 by default.
            rerank: Let the joint model re-rank the shortlist, where the checkpoint gives it any weight.
            where: Filters, such as `["taken=2024-06", "count.dog>=1"]` or `{"colour": ["red", "blue"]}`.
            min_match: Leave out hits whose `match`, the probability that they fit, is lower.
            html: A file to write the hits to as a gallery.
            images: The folders or archives with the photos, if they are not where they were extracted.
            copy_to: A folder to copy the hits' files to. Nothing in it is replaced.
            paths: Return only the paths of the hits that have one.
        """
        if image is not None and (text is not None or like is not None):
            raise UserError("A photo finds texts by itself. To find photos by a photo and words, give it as `like`.")
        if text is None and image is None and like is None and not where:
            raise UserError("Give either one sentence as the text, or one photo, or only filters.")
        least = (EVEN_MATCH if top_k is None else 0.0) if min_match is None else min_match
        _check(text, top_k, least)
        if image is not None and not self.num_texts:
            raise UserError(
                f"{self.path} has no texts for a photo to find. Add a table with `uniter index --data`, or find "
                f"similar photos with --like."
            )
        file = None if html is None else page_file(html, "search")
        allowed = self._filters[self._photos if image is None else self._texts].select(where)
        key, photo = self._key_or_photo(like if image is None else image)
        asked = Asked(top_k, least, rerank, allowed, None if like is None else key or self._key_of_file(like))
        if allowed and allowed.complaint:
            logger.warning(allowed.complaint)
            hits = []
        elif key is None and photo is None:
            hits = self._photos_passing(asked) if text is None else self._photos_for(text, None, asked)
        else:
            regions = self._regions_of(photo) if key is None else self.store[key]
            if like is None:
                hits = self._texts_for(regions, asked)
            else:
                hits = self._photos_like(regions, asked) if text is None else self._photos_for(text, regions, asked)
        with self.photo_finder(images) if images or file or copy_to else nullcontext(self._finder) as finder:
            sightings = finder.sightings({hit["image"] for hit in hits})
            for hit in hits:
                hit["path"] = self._path_of(hit["image"], sightings[hit["image"]])
            if copy_to:
                self._copy(hits, finder, Path(copy_to))
            if file:
                shown = picture_or_reason(finder.read, key) if key else ""
                shown = shown if photo is None or isinstance(photo, Regions) else picture(photo, "The query")
                title = "Photos" if like is None else "Photos like this one"
                title = text or (title if image is None else "Texts that fit this photo")
                write_page(
                    file,
                    title,
                    shown + gallery(hits, finder.read, self.store, by_likeness=like is not None and not text),
                )
        if len(self._photos) > RELEASED_FROM and not next(self._asked) % RELEASED_EVERY:
            for shard in self.store.shards:
                shard.release()
        return paths_of(hits) if paths else hits

    def search_many(
        self,
        queries: PathLike | Iterable[str],
        *,
        html: PathLike | None = None,
        images: Photos | None = None,
        **options: Unpack[Options],
    ) -> list[list[Any]]:
        """The hits of each text, as `search` gives them.

        Args:
            queries: Sentences, or a file with one on each line, or a table with the column `text` or `query`.
            html, images: As for `search`. One page has every query's gallery.
            options: `top_k`, `rerank`, `where`, `min_match`, `copy_to` and `paths`, as for `search`.
        """
        texts = read_queries(queries) if isinstance(queries, str | os.PathLike) else list(queries)
        file = None if html is None else page_file(html, "search", [queries])
        paths = options.pop("paths", False)
        found = [self.search(text, images=images, **options) for text in texts]
        if file:
            with self.photo_finder(images) as finder:
                galleries = (gallery(hits, finder.read, self.store) for hits in found)
                parts = (f"<h2>{escape(text)}</h2>{its}" for text, its in zip(texts, galleries, strict=True))
                write_page(file, f"{len(texts)} queries", "\n".join(parts))
        return list(map(paths_of, found)) if paths else found

    def why_nothing_passes(self, where: Where | None) -> str | None:
        """The message that names the filter, if no photo passes."""
        return selection.complaint if (selection := self._filters[self._photos].select(where)) else None

    def photo_finder(self, images: Photos | None = None) -> PhotoFinder:
        return PhotoFinder([self._sources], images, self._manifest["sources"])

    def _photos_for(self, text: str, like: Regions | None, asked: Asked) -> list[Hit]:
        """Beside a photo, those that the text is likely true of come first, the most alike leading."""
        text = unicodedata.normalize("NFC", text[:READ_CHARACTERS])
        vector, likeness = self.model.text_vector(text), None if like is None else self._likeness(like)
        ids, spans = self.model.tokens(text)
        query = self.model.steps and Query(self.model.steps, ids, vector)
        if query and asked.rerank:
            first = query.estimates(self._photos.compare, self._photos.things)
        else:
            first = self._photos.compare(vector[None])[0]

        def judge(count: int) -> Judged:
            if not query:
                size = depth_of(self.model, count, asked.rerank)
            else:
                size = pool_size(asked.among(self._photos), count) if asked.rerank else count
            if likeness is None:
                return judge_pool(asked.best(first, size), count, asked.least)
            hopes = likeness + (np.minimum(first, 0) / 20 if query and asked.rerank else first)
            rows, _, matches = judge_pool(asked.best(hopes, max(size, POOL)), None, asked.least)
            order = np.lexsort((-likeness[rows], -np.minimum(matches, EVEN_MATCH)))[:count]
            return Judged(rows[order], likeness[rows[order]], matches[order])

        def judge_pool(rows: np.ndarray, count: int | None, least: float) -> Judged:
            rows, stored = self._stored(
                rows[np.argsort(-first[rows], kind="stable")] if not query or not asked.rerank else np.sort(rows)
            )

            def read(places: np.ndarray) -> list[Regions]:
                return [self.store.read_row(row) for row in stored[places].tolist()]

            def pairs(places: np.ndarray) -> tuple[list[str], np.ndarray, list[Regions]]:
                return [text] * len(places), np.tile(vector, (len(places), 1)), read(places)

            if not (query and asked.rerank):
                return self._judged_jointly(rows, first[rows], pairs, asked)
            bounds = query.bounds(photos := lambda places: photo_arrays(read(places)), self._sizes[stored])
            places, scores = query.best(photos, bounds, count, log_odds(least))
            return Judged(rows[places], scores, sigmoid(scores))

        hits = self._hits(self._photos, judge, asked)
        for start in range(0, len(hits), POINTED_AT_ONCE):
            photos = [self.store[hit["image"]] for hit in hits[start : start + POINTED_AT_ONCE]]
            found = _members(query, text, spans, photos) if query else point(self.model, text, vector, photos)
            for hit, boxes in zip(hits[start:], found, strict=False):
                hit["boxes"] = boxes
        return hits

    def _texts_for(self, photo: Regions, asked: Asked) -> list[Hit]:
        similarities = self._texts.compare(self.model.photo_vector(photo)[None])[0]

        def judge(count: int) -> Judged:
            rows = asked.best(similarities, depth_of(self.model, count, asked.rerank))

            def pairs(places: np.ndarray) -> tuple[list[str], np.ndarray, list[Regions]]:
                texts = [entry["text"] for entry in self._texts.entries_at(rows[places])]
                return texts, self._texts.vectors_at(rows[places]), [photo] * len(places)

            return self._judged_jointly(rows, similarities[rows], pairs, asked)

        return self._hits(self._texts, judge, asked)

    def _judged_jointly(self, rows: np.ndarray, similarities: np.ndarray, pairs: Pairs, asked: Asked) -> Judged:
        if not len(rows):
            return Judged(rows, similarities, similarities)
        places, scores, matches = judged(self.model, similarities, pairs, asked.rerank)
        return Judged(*(values[matches >= asked.least] for values in (rows[places], scores, matches)))

    def _likeness(self, photo: Regions) -> np.ndarray:
        """The cosine, for vectors of unit length."""
        return 1 - self._photos.compare(self.model.photo_vector(photo)[None], "sqeuclidean")[0] / 2

    def _photos_like(self, photo: Regions, asked: Asked) -> list[Hit]:
        likeness, (slope, bias) = self._likeness(photo), LIKENESS_ODDS
        matches = sigmoid(slope * likeness + bias) if self.model.network.config.is_aligned else likeness.clip(0, 1)

        def judge(count: int) -> Judged:
            rows = asked.best(likeness, count)
            return Judged(*(values[matches[rows] >= asked.least] for values in (rows, likeness[rows], matches[rows])))

        return self._hits(self._photos, judge, asked)

    def _photos_passing(self, asked: Asked) -> list[Hit]:
        """A photo's copies are neighbours, so that none is cut off."""
        assert asked.allowed is not None
        keys, photo_of, rows_of = self._keys.to_pylist(), self.store.photos(), defaultdict(list)
        for row in sorted(np.flatnonzero(asked.allowed.entries).tolist(), key=keys.__getitem__):
            rows_of[photo_of.get(keys[row])].append(row)
        rows = np.concatenate(list(rows_of.values()))
        everything = Judged(rows, np.zeros(len(rows)), np.ones(len(rows)))
        return self._hits(self._photos, lambda count: Judged(*(values[:count] for values in everything)), asked)

    @cached_property
    def _keys(self) -> pa.ChunkedArray:
        return pa.chunked_array([chunk for shard in self._photos.shards for chunk in shard.table["key"].chunks])

    @cached_property
    def _sizes(self) -> np.ndarray:
        return self.store.table["num_regions"].to_numpy()

    @cached_property
    def _store_rows(self) -> np.ndarray:
        return pc.index_in(self._keys, self.store.table["key"].combine_chunks()).fill_null(-1).to_numpy()

    def _stored(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those that have regions, which a stopped update may have taken, and their rows in the store."""
        rows = rows[self._store_rows[rows] >= 0]
        return rows, self._store_rows[rows]

    @cached_property
    def _finder(self) -> PhotoFinder:
        """For paths alone, so it opens nothing."""
        return self.photo_finder()

    @cached_property
    def _sources(self) -> PhotoSources:
        return PhotoSources(self.path / REGIONS)

    def _hits(self, shelf: Shelf, judge: Judge, asked: Asked) -> list[Hit]:
        depth = asked.top_k + 2 if asked.top_k else len(shelf) + 1  # one more shows that the last has all its copies
        while True:
            rows, scores, matches = judge(depth)
            entries = shelf.entries_at(rows := rows[:depth])
            groups = self._present(shelf, entries, asked.but)
            if len(rows) < depth or len(groups) > (asked.top_k or 0):
                break
            depth *= 2

        def precedence(place: int) -> tuple[bool, int, str]:
            """Among copies, one that a table names stands for all, and then the one with the plainest name."""
            entry = entries[place]
            return entry.get("is_copy", not (entry["fields"] or "text" in entry)), len(entry["image"]), entry["image"]

        def hit(places: list[int]) -> Hit:
            shown, *copies = sorted(places, key=precedence)
            entry = entries[shown]
            row = asked.allowed.shown(rows[shown], entry) if asked.allowed else joined([entry])
            own: Hit = {"image": entry["image"]} | ({"text": row["text"]} if "text" in row else {})
            own |= {"path": None, "score": float(scores[places[0]]), "match": float(matches[places[0]]), "boxes": []}
            return carrying(own | {"copies": [entries[place]["image"] for place in copies]}, row["fields"])

        return list(map(hit, groups[: asked.top_k]))

    def _present(self, shelf: Shelf, entries: Sequence[Entry], but: str | None) -> list[list[int]]:
        """The places of those whose files have not gone since the last update, with a photo's copies together."""
        keys = {entry["image"] for entry in entries}
        gone = {key for key in keys if key not in self.store} | self._sources.missing(self._sources.files_of(keys))[0]
        if gone - self._known_gone:
            logger.warning("Left out %d deleted or moved photos. `uniter index` follows those that moved.", len(gone))
            self._known_gone |= gone
        groups = defaultdict(list)
        for place, entry in enumerate(entries):
            if (key := entry["image"]) not in gone and key != but:
                groups[self.store.photo_of(key) if shelf is self._photos else place].append(place)
        return list(groups.values())

    def _path_of(self, key: str, files: Sequence[Sighting]) -> str | None:
        """A file that has got another content since the last update is not this photo's."""
        photo = self.store.photo_of(key)
        for file in filter(lambda file: os.path.isfile(file.path), files):
            is_unchanged = file.photo == photo and file.stamp == file_stamp(file.path)
            with suppress(OSError):
                if is_unchanged or self._is_photo(key, photo_file(file.path)()):
                    return file.path
        return None

    def _is_photo(self, key: str, content: bytes) -> bool:
        return photo_digest(content) == self.store.photo_of(key) or not self.store.knows_file(key)

    def _copy(self, hits: Sequence[Hit], finder: PhotoFinder, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        paths, lacking = {hit["image"]: hit["path"] for hit in hits}, []
        for key, path in paths.items():
            content = None
            with suppress(*MISTAKES):
                content = photo_file(path)() if path else finder.read(key)
            if content is None or not (path or self._is_photo(key, content)):
                lacking.append(key)
            elif (copy := _write_new(folder / Path(path or key).name, content)) and path:
                with suppress(OSError):  # not every drive keeps dates
                    os.utime(copy, (os.path.getatime(path), os.path.getmtime(path)))
        if lacking:
            logger.warning("%d hits, such as %s, %s, and were not copied.", len(lacking), lacking[0], NO_FILE)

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
        origin = photo_file(image).origin
        parts = photo_key(origin).split("/")
        keys = [key for key in (origin, *("/".join(parts[start:]) for start in range(len(parts)))) if key in self.store]
        files = ((key, file.path) for key, its in self._finder.sightings(keys).items() for file in its)
        return next((key for key, path in files if os.path.isfile(path) and os.path.samefile(path, image)), None)

    def _regions_of(self, image: object) -> Regions:
        regions = image if isinstance(image, Regions) else self.model.extractor()(image)
        self.model.processor(regions=regions)  # refuses another extractor's
        if regions.features.shape[1] != self.store.feature_size:
            raise UserError(f"The index takes features of width {self.store.feature_size}, and these have another.")
        return regions


def _check(text: object, top_k: int | None, min_match: float) -> None:
    if text is not None and not (isinstance(text, str) and text.strip()):
        raise UserError("Give either one sentence as the text, or one photo.")
    if top_k is not None and not 1 <= top_k <= MOST_HITS:
        raise UserError(f"The number of hits must be between 1 and {MOST_HITS}, not {top_k}. --all has no limit.")
    if not 0 <= min_match <= 1:
        raise UserError(f"The least match is a probability between 0 and 1, such as 0.5, not {min_match}.")


def paths_of(hits: Sequence[Hit]) -> list[str]:
    if lacking := [hit["image"] for hit in hits if hit["path"] is None]:
        logger.warning("%d hits, such as %s, %s, so they have no path.", len(lacking), lacking[0], NO_FILE)
    return list(dict.fromkeys(hit["path"] for hit in hits if hit["path"]))


def _write_new(wanted: Path, content: bytes) -> Path | None:
    """Under that name or, where another file has it, as `name (2)`. None if the folder has it already."""
    for number in numbers_from(1):
        path = wanted.with_stem(f"{wanted.stem} ({number})") if number > 1 else wanted
        if not os.path.lexists(path):
            break
        if path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content:
            return None
    with path.open("xb") as file:
        try:
            file.write(content)
            file.flush()
        except BaseException:
            path.unlink()
            raise
    return path


def _members(query: Query, text: str, spans: np.ndarray, photos: Sequence[Regions]) -> list[list[Found]]:
    """Each box that is likely one of the things asked for, with the words that name it."""
    places = (spans[tokens > 0] for tokens in query.claims["tokens"])
    words = [text[own.min() : own.max()] if len(own) else "" for own in places]

    def found(photo: Regions, members: np.ndarray) -> Iterator[Found]:
        for region in np.flatnonzero(members.max(0) > EVEN_MATCH):
            box = [round(edge, 1) for edge in photo.boxes[region].tolist()]
            yield {"box": box, "words": words[members[:, region].argmax()]}

    return [list(found(*own)) for own in zip(photos, query.members(photo_arrays(photos)), strict=True)]


def read_queries(path: PathLike, encoding: str | None = None) -> list[str]:
    """One on each line of plain text, or those in a table's column `text` or `query`."""
    written = read_list(path, (TEXT.name, "query", "queries", *TEXT.aliases), encoding, of_names=False)
    if not (queries := [" ".join(query.split()) for query in written if query]):
        raise UserError(f"{path} holds no queries. Put one on each line.")
    return queries
