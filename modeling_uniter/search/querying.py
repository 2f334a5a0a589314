"""`uniter search` as a class. With the starter or a descendant, it needs PyTorch only to read a new photo."""

from __future__ import annotations

import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from html import escape
from itertools import count, islice, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from ..data.digests import DIGITS, photo_digest
from ..data.keys import find_key, may_be_photo, path_of
from ..data.photos import PhotoFinder, photo_file, photo_key
from ..data.store import RegionStore
from ..data.table_files import read_list
from ..data.tables import TEXT, carrying
from ..inference.pages import (
    Mark,
    card,
    cards,
    colours_of,
    note,
    page_file,
    percent,
    picture,
    picture_or_reason,
    write_page,
)
from ..processing.graphs import READ_CHARACTERS, runs_graphs, use_runtime
from ..processing.photo import Photo, decoded_text, read_photo
from ..runtime.errors import MISTAKES, UserError
from ..runtime.files import PathLike
from ..tasks.ranking import POOL, Arrays, Query, Ranked, Ranking, descending, highest, sigmoid
from .filters import Filters, Selection, Where
from .index_files import REGIONS, Entry, Found, Reader, Shelf, found_box, joined, read_manifest

if TYPE_CHECKING:
    from ..data.table_photos import Photos
    from ..inference.opening import Model
    from ..processing.extractor_base import Device
    from ..processing.regions import Regions
    from .index_model import IndexModel

logger = logging.getLogger(__name__)

Hit = dict[str, Any]

MOST_HITS, POINTED_AT_ONCE = 1000, 32
EVEN_MATCH = 0.5
LIKENESS_ODDS = (13.06, -10.89)  # of a cosine and 1: that a caption of one photo fits the other
KEPT_READ = 2048  # photos, after which their pages are given back, or a large store would fill the process
NO_FILE = "have no file of their own that is as it was indexed"


class IndexedKey(str):
    """The key of an indexed photo, which is never taken for a path."""


class Asked(NamedTuple):
    shelf: Shelf
    allowed: Selection | None
    passes: np.ndarray  # for each of the shelf's rows
    rows: np.ndarray  # the candidates, which a `Ranked.place` is among: one for all of a photo's copies
    top_k: int | None  # None for all that reach `least`
    least: float
    rerank: bool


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
        self.store, self._given, self._device = RegionStore(self.path / REGIONS), model, device
        self._note = None  # a model that is given loaded may be a passing one, so no graphs are made for it
        if model is None or isinstance(model, str | os.PathLike):
            self._note = Reader.note_of(self.path, self._manifest, model, self.store.extractor)
        self._is_noted = bool(self._note and self._note.exists() and runs_graphs(str(device or "cpu")))
        if not self._is_noted:
            _ = self.model  # refuses another
        self._filters = {shelf: Filters(shelf, self.store) for shelf in (self._photos, self._texts)}
        self._photos_read, self._known_gone = 0, set[str]()
        self.report: dict[str, object] = {}  # what `build_index` extracted, removed and left out

    @cached_property
    def model(self) -> IndexModel:
        from .index_model import find_model

        model = find_model(self.path, self._manifest, self._given, self._device)
        model.go_on_with(self.store.extractor)
        return model

    @cached_property
    def _reader(self) -> Reader | None:
        own = cache(lambda: self.model.reader(self._note))
        if self._note and self._is_noted and (saved := Reader.saved(self._note, lambda *step: own().steps(*step))):
            return saved
        return own() if self.model.has_steps else None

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
        least = (EVEN_MATCH if top_k is None else 0.0) if min_match is None else min_match
        _check(text, image, like, where, top_k, least)
        if image is not None and not self.num_texts:
            raise UserError(
                f"{self.path} has no texts for a photo to find. Add a table with `uniter index --data`, or find "
                f"similar photos with --like."
            )
        file = None if html is None else page_file(html, "search")
        shelf = self._photos if image is None else self._texts
        allowed = self._filters[shelf].select(where)
        if allowed and allowed.complaint:
            logger.warning(allowed.complaint)
        own_key, photo = self._photo_of(like if image is None else image)
        passes, rows = self._candidates(shelf, allowed, own_key, by_keys=text is None and photo is None)
        asked = Asked(shelf, allowed, passes, rows, top_k, least, rerank)
        if not len(rows):
            hits = []
        elif text is not None:
            hits = self._photos_for(unicodedata.normalize("NFC", text.lstrip()[:READ_CHARACTERS]), photo, asked)
        elif photo is None:
            hits = self._hits((Ranked(place, 0.0, 1.0) for place in range(len(rows))), asked)
        else:
            hits = self._hits((self._photos_like if image is None else self._texts_for)(photo, asked), asked)
        with self.photo_finder(images) as finder:
            sightings = finder.sightings({hit["image"] for hit in hits})
            for hit in hits:
                hit["path"] = path_of(self.store, hit["image"], sightings[hit["image"]])
            if copy_to:
                self._copy(hits, finder, Path(copy_to))
            if file:
                shown = picture_or_reason(finder.read, photo) if isinstance(photo, str) else ""
                shown += picture(photo, "The query") if isinstance(photo, Photo) else ""
                title = "Texts that fit this photo" if image is not None else "Photos" + " like this one" * bool(photo)
                found = gallery(hits, finder.read, self.store, by_likeness=like is not None and not text)
                write_page(file, text or title, shown + found)
        return paths_of(hits) if paths else hits

    def search_many(
        self,
        queries: PathLike | Iterable[str],
        *,
        html: PathLike | None = None,
        images: Photos | None = None,
        **options: Any,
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

    def why_nothing_passes(self, where: Where | None, of_texts: bool = False) -> str | None:
        """The message that names the filter, if no photo passes, or no text. After a search it costs nothing."""
        selection = self._filters[self._texts if of_texts else self._photos].select(where)
        return selection.complaint if selection else None

    def photo_finder(self, images: Photos | None = None) -> PhotoFinder:
        return PhotoFinder([self.store.photo_sources], images, self._manifest["sources"])

    def _candidates(
        self, shelf: Shelf, allowed: Selection | None, own_key: str | None, by_keys: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The `passes` and `rows` of `Asked`. A photo is not among its own hits."""
        passes = np.ones(len(shelf), bool) if allowed is None else allowed.entries
        if shelf is self._texts:
            return passes, np.flatnonzero(passes)
        passes = (
            passes & (self._store_rows >= 0) & (self._store_rows != (self.store.row_of(own_key) if own_key else -1))
        )
        rows = np.flatnonzero(passes)
        if by_keys:
            rows = rows[pc.sort_indices(shelf.column("key").take(rows)).to_numpy()]
        return passes, rows[np.sort(np.unique(self._copies[rows], return_index=True)[1])]

    def _photos_for(self, text: str, like: object, asked: Asked) -> list[Hit]:
        """Beside a photo, those that the text is likely true of come first, the most alike leading."""
        query, words = self._reader(text) if self._reader else (None, [])
        likeness = None if like is None else self._likeness(like)[asked.rows]
        if query and asked.rerank:
            hits = self._hits(self._by_claims(query, likeness, asked), asked)
        else:
            hits = self._hits(self._by_shortlist(text, likeness, asked), asked)
        for start in range(0, len(hits), POINTED_AT_ONCE):
            part = hits[start : start + POINTED_AT_ONCE]
            if query:
                found = _members(
                    query, words, self._inputs(np.array([self.store.row_of(hit["image"]) for hit in part]))
                )
            else:
                found = self.model.point(text, [self.store[hit["image"]] for hit in part])
            for hit, boxes in zip(part, found, strict=True):
                hit["boxes"] = boxes
        return hits

    def _by_claims(self, query: Query, likeness: np.ndarray | None, asked: Asked) -> Iterator[Ranked]:
        stored = self._store_rows[asked.rows]

        def photos(places: np.ndarray) -> Arrays:
            return self._inputs(stored[places])

        def estimate() -> np.ndarray:
            odds = query.estimates(self._photos.compare, self._photos.things)[asked.rows]
            return odds if likeness is None else likeness + np.minimum(odds, 0) / 20

        sizes = self.store.table["num_regions"].to_numpy()[stored]
        return query.hits(photos, sizes, estimate if asked.top_k else None, asked.least, likeness)

    def _by_shortlist(self, text: str, likeness: np.ndarray | None, asked: Asked) -> Iterator[Ranked]:
        vector, depth = self.model.text_vector(text), asked.top_k or len(asked.rows)
        similarities, stored = self._photos.compare(vector[None])[0][asked.rows], self._store_rows[asked.rows]

        def judged(pool: np.ndarray, count: int) -> Iterator[Ranked]:
            def pairs(places: np.ndarray) -> tuple[list[str], np.ndarray, list[Any]]:
                photos = list(map(self.store.read_row, stored[pool[places]].tolist()))
                return [text] * len(places), np.tile(vector, (len(places), 1)), photos

            return self.model.judged(similarities[pool], pairs, count, asked.least, asked.rerank)

        if likeness is None:
            return judged(np.arange(len(stored)), depth)
        pool, ranking = highest(likeness + similarities, max(depth, POOL)), Ranking(None, 0, likeness)
        places, _, matches = np.array(list(judged(pool, len(pool)))).reshape(-1, 3).T
        with np.errstate(divide="ignore"):
            ranking.add(pool[places.astype(int)], np.log(matches / (1 - matches)))
        return ranking

    def _texts_for(self, photo: object, asked: Asked) -> Iterator[Ranked]:
        regions = self._regions_of(photo)
        similarities = self._texts.compare(self.model.photo_vector(regions)[None])[0][asked.rows]

        def pairs(places: np.ndarray) -> tuple[list[str], np.ndarray, list[Any]]:
            texts = [entry["text"] for entry in self._texts.entries_at(asked.rows[places])]
            return texts, self._texts.vectors_at(asked.rows[places]), [regions] * len(places)

        return self.model.judged(similarities, pairs, asked.top_k or len(asked.rows), asked.least, asked.rerank)

    def _photos_like(self, photo: object, asked: Asked) -> Iterator[Ranked]:
        likeness, (slope, bias) = self._likeness(photo)[asked.rows], LIKENESS_ODDS
        matches = sigmoid(slope * likeness + bias) if "aligned" in self._manifest["probe"] else likeness.clip(0, 1)
        places = (place for part in descending(likeness, POOL) for place in part.tolist())
        ranked = (Ranked(place, float(likeness[place]), float(matches[place])) for place in places)
        return takewhile(lambda hit: hit.match >= asked.least, ranked)

    def _likeness(self, photo: object) -> np.ndarray:
        """The cosine, for vectors of unit length."""
        if isinstance(photo, str) and len(rows := np.flatnonzero(self._store_rows == self.store.row_of(photo))):
            vector = self._photos.vectors_at(rows)[0]
        else:
            vector = self.model.photo_vector(self._regions_of(photo))
        return 1 - self._photos.compare(vector[None], "sqeuclidean")[0] / 2

    def _regions_of(self, photo: object) -> Regions:
        return self.store[photo] if isinstance(photo, str) else self.model.regions_of(photo)

    def _inputs(self, rows: np.ndarray) -> Arrays:
        self._photos_read += len(rows)
        if self._photos_read > KEPT_READ < len(self.store):
            self._photos_read = 0
            for shard in self.store.shards:
                shard.release()
        return self.store.model_inputs(rows)

    @cached_property
    def _store_rows(self) -> np.ndarray:
        """For each of the shelf's photos, or −1 where a stopped update has taken its regions."""
        rows = pc.index_in(self._photos.column("key"), self.store.table["key"].combine_chunks())
        return rows.fill_null(-1).to_numpy()

    @cached_property
    def _copies(self) -> np.ndarray:
        """For each of the shelf's photos, a number that its copies share."""
        photos = pc.utf8_slice_codeunits(self.store.table["fingerprint"], -DIGITS).combine_chunks()
        return np.append(photos.dictionary_encode().indices, -1)[self._store_rows]

    def _hits(self, ranked: Iterator[Ranked], asked: Asked) -> list[Hit]:
        """Those whose files have not gone since the last update, with a photo's copies together."""
        hits, wanted = list[Hit](), asked.top_k or len(asked.rows)
        groups = self._copies if asked.shelf is self._photos else np.arange(len(asked.shelf))
        while best := list(islice(ranked, wanted - len(hits))):
            own = groups[asked.rows[[one.place for one in best]]]
            rows = np.flatnonzero(asked.passes & np.isin(groups, own))
            files = defaultdict[int, list[tuple[int, Entry]]](list)
            entries = asked.shelf.entries_at(rows)
            gone = self._gone({entry["image"] for entry in entries})
            for row, entry in zip(rows.tolist(), entries, strict=True):
                files[groups[row]] += [(row, entry)] * (entry["image"] not in gone)
            hits += [_hit(one, files[its], asked.allowed) for one, its in zip(best, own, strict=True) if files[its]]
        return hits

    def _gone(self, keys: set[str]) -> set[str]:
        gone = {key for key in keys if key not in self.store} | self.store.photo_sources.missing(keys)[0]
        if gone - self._known_gone:
            logger.warning("Left out %d deleted or moved photos. `uniter index` follows those that moved.", len(gone))
            self._known_gone |= gone
        return gone

    def _copy(self, hits: Sequence[Hit], finder: PhotoFinder, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        paths, lacking = {hit["image"]: hit["path"] for hit in hits}, []
        for key, path in paths.items():
            content = None
            with suppress(*MISTAKES):
                content = photo_file(path)() if path else finder.read(key)
            if content is None or not (path or may_be_photo(self.store, key, content)):
                lacking.append(key)
            elif (copy := _write_new(folder / Path(path or key).name, content)) and path:
                with suppress(OSError):  # not every drive keeps dates
                    os.utime(copy, (os.path.getatime(path), os.path.getmtime(path)))
        if lacking:
            logger.warning("%d hits, such as %s, %s, and were not copied.", len(lacking), lacking[0], NO_FILE)

    def _photo_of(self, image: object) -> tuple[str | None, object]:
        """Its key, if it is indexed; and that key again where the index has its regions, or else the photo itself."""
        if image is None or isinstance(image, IndexedKey) or hasattr(image, "class_probs"):  # the last are `Regions`
            return image if isinstance(image, str) else None, image
        if not isinstance(image, str | os.PathLike) or decoded_text(image) is not None:
            return None, read_photo(image)
        if not os.path.isfile(image):  # a file of that name beats an indexed photo
            return (key := find_key(image, self.store, f"There is no such file, and {self.path}")), key
        file = photo_file(image)
        parts = photo_key(file.origin).split("/")
        keys = [key for key in (file.origin, *("/".join(parts[n:]) for n in range(len(parts)))) if key in self.store]
        seen = ((key, one.path) for key, its in self.photo_finder().sightings(keys).items() for one in its)
        own = next((key for key, path in seen if os.path.isfile(path) and os.path.samefile(path, image)), None)
        return own, own if own and photo_digest(file()) == self.store.photo_of(own) else read_photo(image)


def _hit(ranked: Ranked, files: list[tuple[int, Entry]], allowed: Selection | None) -> Hit:
    def precedence(file: tuple[int, Entry]) -> tuple[bool, int, str]:
        """Among copies, one that a table names stands for all, and then the one with the plainest name."""
        entry = file[1]
        return entry.get("is_copy", not (entry["fields"] or "text" in entry)), len(entry["image"]), entry["image"]

    (place, entry), *copies = sorted(files, key=precedence)
    row = allowed.shown(place, entry) if allowed else joined([entry])
    own: Hit = {"image": entry["image"]} | ({"text": row["text"]} if "text" in row else {})
    own |= {"path": None, "score": ranked.score, "match": ranked.match, "boxes": []}
    return carrying(own | {"copies": [copy["image"] for _, copy in copies]}, row["fields"])


def _check(text: object, image: object, like: object, where: object, top_k: int | None, min_match: float) -> None:
    if image is not None and (text is not None or like is not None):
        raise UserError("A photo finds texts by itself. To find photos by a photo and words, give it as `like`.")
    if text is None and image is None and like is None and not where:
        raise UserError("Give either one sentence as the text, or one photo, or only filters.")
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
    for number in count(1):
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


def _members(query: Query, words: list[str], photos: Arrays) -> list[list[Found]]:
    """Each box that is likely one of the things asked for, with the words that name it."""
    return [
        [found_box(boxes[n], words[members[:, n].argmax()]) for n in np.flatnonzero(members.max(0) > EVEN_MATCH)]
        for boxes, members in zip(photos["region_boxes"], query.run("bound", photos)["members"], strict=True)
    ]


def read_queries(path: PathLike, encoding: str | None = None) -> list[str]:
    """One on each line of plain text, or those in a table's column `text` or `query`."""
    written = read_list(path, (TEXT.name, "query", "queries", *TEXT.aliases), encoding, of_names=False)
    if not (queries := [" ".join(query.split()) for query in written if query]):
        raise UserError(f"{path} holds no queries. Put one on each line.")
    return queries


def verdict(hits: Sequence[Hit], by_likeness: bool = False) -> str | None:
    """What to tell the user if no hit is likely to fit. Some photo is always the most like another."""
    if not hits:
        return "Nothing fits this query."
    is_poor = not by_likeness and max(hit["match"] for hit in hits) < EVEN_MATCH
    return "Nothing seems to fit this query. These are the nearest." if is_poor else None


def marks_of(hits: Sequence[Hit]) -> list[list[Mark]]:
    """Each hit's boxes. The same words have the same colour in all."""
    colours = colours_of(found["words"] for hit in hits for found in hit["boxes"])
    return [[Mark(found["box"], found["words"], colours[found["words"]]) for found in hit["boxes"]] for hit in hits]


def columns_of(hit: Hit) -> dict[str, object]:
    return {name: cell for name, cell in hit.items() if name not in ("image", "score", "match", "boxes", "path")}


def gallery(hits: Sequence[Hit], read: Callable[[str], bytes], store: RegionStore, by_likeness: bool = False) -> str:
    def item(rank: int, hit: Hit, marks: Sequence[Mark]) -> str:
        picture = picture_or_reason(read, hit["image"], marks, store.read(hit["image"], False).size)
        return card(picture, f"{rank}. Match {percent(hit['match'])}", {"image": hit["image"]} | columns_of(hit))

    warning = verdict(hits, by_likeness)
    return (note(warning) if warning else "") + cards(map(item, count(1), hits, marks_of(hits)))
