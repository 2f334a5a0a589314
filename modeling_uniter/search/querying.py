"""`uniter search` as a class."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import cache, cached_property
from html import escape
from itertools import count as numbers_from
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np
import torch

from ..data.digests import photo_digest
from ..data.keys import find_key
from ..data.photo_finder import PhotoFinder
from ..data.photo_sources import PhotoSources, Sighting
from ..data.photos import photo_file, photo_key
from ..data.store import RegionStore
from ..data.table_photos import Photos
from ..inference.opening import Model
from ..inference.pages import page_file, picture, picture_or_reason, write_page
from ..inference.records import carrying
from ..processing.photo import decoded_text, read_photo
from ..processing.regions import Regions
from ..runtime.errors import MISTAKES, UserError
from ..runtime.files import PathLike
from ..runtime.identity import file_stamp
from ..tasks.ranking import similarities
from .filters import Filters, Selection, Where
from .gallery import Hit, gallery
from .index_files import REGIONS, Entry, Shelf, joined, read_manifest, vectors_of
from .index_model import Pair, find_model
from .matches import likeness_match
from .ordering import Ordered, order, shortlist_length
from .pointing import Found, point
from .query_files import read_queries
from .vector_codes import CodeScanner

logger = logging.getLogger(__name__)

MOST_HITS = 1000
CODE_LEADERS = 2048  # scored again by their vectors, with a few more for each row that is wanted
NO_FILE = "have no file of their own that is as it was indexed"
RELEASED_EVERY = 2  # queries of a large index, whose pages would otherwise fill the process


class IndexedKey(str):
    """The key of an indexed photo, which is never taken for a path."""


class Options(TypedDict, total=False):
    top_k: int
    rerank: bool
    where: Where | None
    min_match: float
    copy_to: PathLike | None
    paths: bool


class Scored(NamedTuple):
    score: float
    row: int
    entry: Entry
    vector: torch.Tensor


class Nearest:
    """Finds a shelf's vectors that are nearest to a query."""

    def __init__(self, shelf: Shelf) -> None:
        self.shelf = shelf

    def best(
        self, query: torch.Tensor, count: int, allowed: np.ndarray | None = None, by_distance: bool = False
    ) -> list[Scored]:
        """The rows with the highest dot products, best first.

        Args:
            allowed: A mask of the rows to choose among. They are searched exactly, since codes may lead to none.
            by_distance: For a query of the shelf's own kind. The score is still the cosine, for unit vectors.
        """
        if self.shelf.codes and allowed is None:
            rows = self._scanner.leaders(query, CODE_LEADERS + 4 * count)
        else:
            rows = self._exact_leaders(query, 2 * count + 32, allowed)
        vectors = torch.from_numpy(self.shelf.vectors_at(rows)).float()
        scores = 1 - (vectors - query).square().sum(1) / 2 if by_distance else similarities(query[None], vectors)[0]
        order = scores.argsort(descending=True, stable=True)[:count].numpy()
        entries = self.shelf.entries_at(rows[order])
        return list(map(Scored, scores[order].tolist(), rows[order].tolist(), entries, vectors[order]))

    def _exact_leaders(self, query: torch.Tensor, count: int, allowed: np.ndarray | None) -> np.ndarray:
        """Half precision reads half the memory but rounds the sums, so these must be scored again."""
        rows = torch.arange(len(self.shelf)) if allowed is None else torch.from_numpy(np.flatnonzero(allowed))
        scores = torch.cat([torch.from_dlpack(vectors_of(shard)) @ query.half() for shard in self.shelf.shards])
        scores = scores.float()[rows]
        if len(rows) <= count:
            return rows.numpy()
        return rows[scores >= scores.topk(count, sorted=False).values.min()].numpy()

    @cached_property
    def _scanner(self) -> CodeScanner:
        assert self.shelf.codes is not None
        for shard in self.shelf.shards:  # one at a time, so that they are never all in memory
            shard.check()
            shard.release()
        return CodeScanner(self.shelf.codes, vectors_of(self.shelf.shards[0]).shape[1])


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
        self.model.go_on_with(self.store.extractor)
        shelves, threshold = (self._photos, self._texts), (self.store.extractor or {}).get("threshold", 0)
        known = self.store.table, self.store.class_names or [], float(str(threshold)), lambda: self._sources
        self._filters = {shelf: Filters(shelf, *known) for shelf in shelves}
        self._nearest = {shelf: Nearest(shelf) for shelf in shelves}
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
        top_k: int = 10,
        rerank: bool = True,
        where: Where | None = None,
        min_match: float = 0.0,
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
            like: The same, to find similar photos for. It is not among its own hits.
            top_k: The number of hits.
            rerank: Let the joint model re-rank the shortlist, where the checkpoint gives it any weight.
            where: Filters, such as `["taken=2024-06", "count.dog>=1"]` or `{"colour": ["red", "blue"]}`.
            min_match: Leave out hits whose `match`, the probability that they fit, is lower.
            html: A file to write the hits to as a gallery.
            images: The folders or archives with the photos, if they are not where they were extracted.
            copy_to: A folder to copy the hits' files to. Nothing in it is replaced.
            paths: Return only the paths of the hits that have one.
        """
        if sum(query is not None for query in (text, image, like)) not in ((0, 1) if where else (1,)):
            raise UserError("Give either one sentence as the text, or one photo, or only filters.")
        _check(text, top_k, min_match)
        if image is not None and not self.num_texts:
            raise UserError(
                f"{self.path} has no texts for a photo to find. Add a table with `uniter index --data`, or find "
                f"similar photos with --like."
            )
        file = None if html is None else page_file(html, "search")
        allowed = self._filters[self._photos if image is None else self._texts].select(where)
        key, photo = self._key_or_photo(like if image is None else image)
        if allowed and allowed.complaint:
            logger.warning(allowed.complaint)
            hits = []
        elif text is not None:
            hits = self._photos_for(text, top_k, rerank, allowed, min_match)
        elif allowed and key is None and photo is None:
            hits = self._photos_passing(top_k, allowed)
        else:
            regions = self._regions_of(photo) if key is None else self.store[key]
            if like is None:
                hits = self._texts_for(regions, top_k, rerank, allowed, min_match)
            else:
                hits = self._photos_like(regions, key or self._key_of_file(like), top_k, allowed, min_match)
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
                write_page(file, title, shown + gallery(hits, finder.read, self.store))
        if self._photos.codes and not next(self._asked) % RELEASED_EVERY:
            for shard in (*self.store.shards, *self._photos.shards):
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

    def _photos_for(self, text: str, top_k: int, rerank: bool, allowed: Selection | None, least: float) -> list[Hit]:
        length, vector = shortlist_length(self.model, top_k, rerank), self.model.text_vector(text)
        if not (found := self._shortlist(self._photos, vector, length, allowed)).entries:
            return []
        pair_at = cache(lambda place: Pair(text, vector, self.store[found.entries[place]["image"]]))
        best = order(self.model, found.scores, pair_at, top_k, rerank).cut(least, top_k)
        boxes = point(self.model, text, vector, [pair_at(place).photo for place, _, _ in best])
        return [_hit(found, *hit, its) for hit, its in zip(best, boxes, strict=True)]

    def _texts_for(
        self, photo: Regions, top_k: int, rerank: bool, allowed: Selection | None, least: float
    ) -> list[Hit]:
        length = shortlist_length(self.model, top_k, rerank)
        if not (found := self._shortlist(self._texts, self.model.photo_vector(photo), length, allowed)).entries:
            return []
        pairs = [Pair(entry["text"], one, photo) for entry, one in zip(found.entries, found.vectors, strict=True)]
        ordered = order(self.model, found.scores, pairs.__getitem__, top_k, rerank)
        return [_hit(found, *hit, []) for hit in ordered.cut(least, top_k)]

    def _photos_like(
        self, photo: Regions, own_key: str | None, top_k: int, allowed: Selection | None, least: float
    ) -> list[Hit]:
        found = self._shortlist(self._photos, self.model.photo_vector(photo), top_k, allowed, own_key or "")
        is_aligned = self.model.network.config.is_aligned
        matches = likeness_match(found.scores) if is_aligned else found.scores.clamp(0, 1)
        ordered = Ordered(list(range(len(matches))), found.scores.tolist(), matches.tolist())
        return [_hit(found, *hit, []) for hit in ordered.cut(least, top_k)]

    def _photos_passing(self, top_k: int, allowed: Selection) -> list[Hit]:
        keys, photo_of, rows_of = list(self._photos.by_key("key")), self.store.photos(), defaultdict(list)
        for row in sorted(np.flatnonzero(allowed.entries).tolist(), key=keys.__getitem__):
            rows_of[photo_of.get(keys[row])].append(row)
        waiting, groups = iter(rows_of.values()), list[list[Scored]]()
        while len(groups) != top_k and (rows := [row for its in islice(waiting, MOST_HITS) for row in its]):
            entries = zip(rows, self._photos.entries_at(np.array(rows)), strict=True)
            found = [Scored(0.0, row, entry, torch.empty(0)) for row, entry in entries]
            groups = [*groups, *self._present(self._photos, found)][:top_k]
        candidates = _candidates(groups, allowed)
        return [_hit(candidates, place, 0.0, 1.0, []) for place in range(len(candidates.entries))]

    @cached_property
    def _finder(self) -> PhotoFinder:
        """For paths alone, so it opens nothing."""
        return self.photo_finder()

    @cached_property
    def _sources(self) -> PhotoSources:
        return PhotoSources(self.path / REGIONS)

    def _shortlist(
        self, shelf: Shelf, query: torch.Tensor, count: int, allowed: Selection | None, like: str | None = None
    ) -> Candidates:
        """`like` says that the query is a photo of the shelf's own kind, and names it if it is indexed."""
        depth = count + 2  # one more than is wanted shows that the last has all its copies
        while True:
            found = self._nearest[shelf].best(query, depth, allowed and allowed.entries, by_distance=like is not None)
            groups = self._present(shelf, [row for row in found if row.entry["image"] != like])
            if len(groups) > count or len(found) < depth:
                return _candidates(groups[:count], allowed)
            depth *= 2

    def _present(self, shelf: Shelf, found: Sequence[Scored]) -> list[list[Scored]]:
        """Those whose files have not gone since the last update, with a photo's copies together."""
        keys = {row.entry["image"] for row in found}
        gone = {key for key in keys if key not in self.store} | self._sources.missing(self._sources.files_of(keys))[0]
        if gone - self._known_gone:
            logger.warning("Left out %d deleted or moved photos. `uniter index` follows those that moved.", len(gone))
            self._known_gone |= gone
        groups = defaultdict(list)
        for row in found:
            if (key := row.entry["image"]) not in gone:
                groups[self.store.photo_of(key) if shelf is self._photos else row.row].append(row)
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


def _check(text: object, top_k: int, min_match: float) -> None:
    if text is not None and not (isinstance(text, str) and text.strip()):
        raise UserError("Give either one sentence as the text, or one photo.")
    if not 1 <= top_k <= MOST_HITS:
        raise UserError(f"The number of hits must be between 1 and {MOST_HITS}, not {top_k}.")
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


def _candidates(groups: Sequence[Sequence[Scored]], allowed: Selection | None) -> Candidates:
    """Among copies, one that a table names stands for all, and then the one with the plainest name."""

    def precedence(row: Scored) -> tuple[bool, int, str]:
        entry = row.entry
        return entry.get("is_copy", not (entry["fields"] or "text" in entry)), len(entry["image"]), entry["image"]

    def shown(row: Scored) -> Entry:
        return {"image": row.entry["image"], **(allowed.shown(row.row, row.entry) if allowed else joined([row.entry]))}

    members = [sorted(group, key=precedence) for group in groups]
    copies = [[row.entry["image"] for row in rows[1:]] for rows in members]
    scores, vectors = torch.tensor([group[0].score for group in groups]), [group[0].vector for group in groups]
    return Candidates(scores, [shown(rows[0]) for rows in members], vectors, copies)


def _hit(found: Candidates, place: int, score: float, match: float, boxes: Sequence[Found]) -> Hit:
    entry = found.entries[place]
    own = {name: value for name, value in entry.items() if name != "fields"}
    own |= {"path": None, "score": score, "match": match, "boxes": boxes, "copies": found.copies[place]}
    return carrying(own, entry["fields"])
