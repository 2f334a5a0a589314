"""Keeping evaluation photos out of training: parts that cannot leak, and `uniter filter` as a function."""

import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, Self

import numpy as np
import pyarrow as pa
import xxhash
from tqdm.auto import tqdm

from ..processing.photo import UnreadablePhoto
from ..runtime.errors import UserError
from ..runtime.files import OwnedFile, PathLike
from .digests import as_thumbnails, have_near_duplicate, traits_of
from .examples import Examples, same_photos, set_aside
from .keys import AMBIGUOUS, find_keys, match_places
from .photos import PhotoReaders, open_photos
from .table_files import Row, is_empty, plain_name
from .table_photos import Photos, named_photos, without_photos
from .tables import Column, Role, Table, TableSource, as_list, as_tables, is_embedded, listed, parse_image

logger = logging.getLogger(__name__)

STRAY_SHARE = 0.02  # of a validation set: published splits hide about so many photos that were saved again
_READING = ("table", "split", "columns", "encoding", "list_separator")  # the fields of an entry that make its tables

REASONS = ("id", "url", "near_duplicate")
_COLUMNS = ("image", "images", "coco_id", "flickr_id", "url", "flickr_url")
_COCO_NAME = re.compile(r"(?:^|/|coco_(?:[a-z]+\d*_)?)(0\d{11})\.\w+$", re.IGNORECASE)
_FLICKR_RECORD = re.compile(r"^flickr30k_0*(\d+)\.npz$")  # in the original's databases
_FLICKR_URL = re.compile(r"flickr\.com/(?:photos/[^/]+/(\d+)|(?:\d+/)+(\d+)_)")
_ID = re.compile(r"\s*0*([1-9]\d*)(?:\.0)?\s*")  # NA, -1 and 0 are how programs write that there is none
_COMPARED_AT_ONCE = 1 << 15

Mark = tuple[str, str]  # what identifies a photo: ("coco", "139"), ("flickr", "42") or ("url", "a.org/1.jpg")
Marked = dict[str, set[Mark]]  # by the photo's name in a table


@dataclass
class DataSet:
    """One entry of a recipe's `corpora` or `validation_sets`, or the same from the arguments."""

    tables: list[Table]
    regions: Any = None
    extra_regions: Any = None
    name: str | None = None
    mix: Mapping[str, float] | None = None
    ratio: float = 1.0


@dataclass
class SplitPlan:
    """What to train on and what to validate on.

    Args:
        by_appearance: `fraction` goes by the order of the rows, and not by the photos, as it did for some stored runs.
    """

    corpora: list[DataSet]
    validation: list[DataSet] = field(default_factory=list)
    fraction: float | None = None
    allow_overlap: bool = False
    by_appearance: bool = False

    @classmethod
    def of(
        cls,
        train: TableSource | None,
        validation: TableSource | None = None,
        *,
        train_split: str | None = None,
        validation_split: str | None = None,
        validation_fraction: float | None = None,
        allow_overlap: bool = False,
        by_appearance: bool = False,
        ignore_splits: bool = False,
        corpora: Iterable[Mapping[str, object]] | None = None,
        validation_sets: Iterable[Mapping[str, object]] | None = None,
        **shared: Any,
    ) -> Self:
        """An argument beats the recipe's list. `shared` are the fields of an entry that apply unless it has them."""

        def data_sets(role: Role, entries: Iterable[Mapping[str, Any]] | None) -> Iterator[DataSet]:
            for entry in (shared | dict(entry) for entry in entries or ()):
                table, split, columns, *reading = (entry.pop(name, None) for name in _READING)
                tables = as_tables(table, split, columns, role, *reading)
                yield DataSet([table.whole() for table in tables] if ignore_splits else tables, **entry)

        if validation is None and validation_split is not None:
            validation = train
        if train is not None:
            corpora = [{"table": train, "split": train_split}]
        if validation is not None:
            validation_sets = [{"table": validation, "split": validation_split}]
        parts, held_out = list(data_sets("train", corpora)), list(data_sets("validation", validation_sets))
        if not parts:
            raise UserError("Give a table to train on with --train, or a recipe that lists `corpora`.")
        if held_out and validation_fraction is not None:
            raise UserError("Give --validation or --validation-fraction, not both.")
        if not (held_out or ignore_splits) and validation_fraction is None:
            for part in parts:
                if own := [table.changed(role="validation") for table in part.tables if table.offers("validation")]:
                    held_out.append(replace(part, tables=own))
        return cls(parts, held_out, validation_fraction, allow_overlap, by_appearance)

    @property
    def has_validation(self) -> bool:
        return bool(self.validation) or self.fraction is not None

    def divide(self, parts: Sequence[Examples]) -> tuple[list[Examples], list[Examples]]:
        """The examples to train and to validate on, given those of each corpus and then of each validation set."""
        corpora, validation = list(parts[: len(self.corpora)]), list(parts[len(self.corpora) :])
        if self.fraction is not None:
            kept, aside = zip(*set_aside(corpora, self.fraction, by_appearance=self.by_appearance), strict=True)
            return list(kept), list(aside)
        if validation and not self.allow_overlap:
            corpora = _without_stray_copies(corpora, validation)
        return corpora, validation

    @contextmanager
    def open_photos(
        self, name: str, columns: Sequence[Column], images: Photos | None
    ) -> Iterator[tuple[Examples, Examples, PhotoReaders]]:
        """For work on the photos themselves: the examples to train and to validate on, and their photos."""
        if not self.has_validation:
            raise UserError("Give --validation, --validation-split or --validation-fraction, or a `split` column.")
        data_sets = [*self.corpora, *self.validation]
        parts = [Examples.read(name, data.tables, columns) for data in data_sets]
        with named_photos(parts, [table for data in data_sets for table in data.tables], columns, images) as photos:
            readers = dict(iter(photos))
            seen = {key: found for key, read in readers.items() if (found := _hash_and_thumbnail(key, read))}
            parts = [without_photos(part, readers.keys() - seen.keys()) for part in photos.parts]
            for part in parts:
                hashes, thumbnails = zip(*map(seen.__getitem__, part.keys.to_pylist()), strict=True)
                part.photo_hashes = np.array(hashes, np.uint64)
                part.thumbnails = pa.chunked_array([thumbnails], pa.large_binary()), np.arange(len(hashes))
            (train,), (validation,) = self.divide(parts)
            yield train, validation, {key: readers[key] for key in seen}


def require_apart(
    corpora: Sequence[Examples], validation: Sequence[Examples], ids: Sequence[np.ndarray] = (), tolerated: float = 0
) -> None:
    """Refuse validation photos that are trained on, under whatever name. `ids` stand in for `same_photos` of all."""
    ids, count = ids or same_photos([*corpora, *validation]), len(corpora)
    for examples, own in zip(validation, ids[count:], strict=True):
        if len(shared := np.flatnonzero(np.isin(own, np.concatenate(ids[:count])))) > tolerated * len(own):
            raise UserError(
                f"{examples.where_photo(shared[0])}: {len(shared)} of the {len(examples.keys)} validation photos, such "
                f"as '{examples.keys[shared[0]]}', are also in the training data, themselves or as copies. The score "
                f"would reward remembering them. Split by photo, as --validation-fraction does, or add --allow-overlap "
                f"(in Python, allow_overlap=True)."
            )


def _without_stray_copies(corpora: Sequence[Examples], validation: Sequence[Examples]) -> list[Examples]:
    """A few copies that were saved again are no fault of whoever split the table, so training does without them."""
    ids = same_photos([*corpora, *validation])
    require_apart(corpora, validation, ids, STRAY_SHARE)
    require_apart(corpora, validation, [part.photo_hashes for part in (*corpora, *validation)])
    held_out, kept = np.concatenate(ids[len(corpora) :]), []
    for corpus, own in zip(corpora, ids, strict=False):
        if (is_copy := np.isin(own, held_out)[corpus.photos].any(1)).all():
            require_apart([corpus], validation)
        if is_copy.any():
            rows = corpus.describe_rows(np.flatnonzero(is_copy), 8)
            logger.warning("Left out of training, since their photos are copies of validation photos: %s.", rows)
        kept.append(corpus.select(np.flatnonzero(~is_copy)) if is_copy.any() else corpus)
    return kept


def _hash_and_thumbnail(key: str, read: Callable[[], bytes]) -> tuple[int, bytes] | None:
    try:
        content = read()
        return xxhash.xxh3_64_intdigest(content), traits_of(content).thumbnail
    except UnreadablePhoto:  # the work on it says why
        return xxhash.xxh3_64_intdigest(content), b""
    except OSError as error:
        logger.warning("Skipped %s: %s", key, error)
        return None


def remove_overlap(
    data: TableSource,
    evaluation: TableSource,
    output: PathLike,
    *,
    images: Photos | None = None,
    evaluation_images: Photos | None = None,
    split: str | None = None,
    evaluation_split: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> dict[str, object]:
    """Write the rows of `data` whose photo is in no `evaluation` table to a JSON Lines file, and return the counts.

    Photos match by COCO id, by URL or Flickr id, by name where nothing shows them to differ and, given `images`, by
    near-duplicate picture.

    Args:
        data: The table to filter.
        evaluation: A table, or a list of them.
        output: The file to write.
        images, evaluation_images: The folders or archives of each side's photos; one argument may serve both.
        split: The splits of `data` to keep.
        evaluation_split: The splits of `evaluation` to remove, between commas. The default is all but `train`.
        columns: Our column names to those of `data`, and of the evaluation tables that have them.
        encoding: That of text files, if it is not UTF-8.
    """
    if Path(output).suffix.lower() != ".jsonl":
        raise UserError(f"The filtered table is JSON Lines, so {output} must end in .jsonl.")
    if evaluation_images and not images:
        raise UserError("Comparing pictures needs the pre-training photos too: give --images.")
    file = OwnedFile(output, "filter", [data, evaluation])
    table = Table(data, split, columns or {}, "train", encoding).whole()
    ours, reasons, namesakes, held_out = _marked(table), dict[str, str](), dict[str, str](), set[str]()
    for other in as_tables(evaluation, evaluation_split, None, "held out", encoding):
        theirs = _marked(other.mapped(table.columns))
        marks = set[Mark]().union(*theirs.values())
        for name in ours:
            if kinds := {kind for kind, _ in ours[name] & marks}:
                reasons[name] = "id" if "coco" in kinds else reasons.get(name, "url")
        namesakes |= _namesakes(ours, theirs, other.name, must_tell=not images)
        held_out.update(theirs)
    if images:
        known = dict(_thumbnails(held_out, evaluation_images or images))
        for name, is_copy in _copies([name for name in ours if name not in reasons], images, known):
            if is_copy:
                reasons[name] = "near_duplicate"
            elif namesakes.get(name) in known:
                del namesakes[name]
    reasons |= dict.fromkeys(namesakes, "id")

    rows: Counter[bool] = Counter()
    with file.draft() as path, path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
        for row, photos in _photo_rows(table):
            rows[kept := reasons.keys().isdisjoint(photos)] += 1
            if kept:
                stream.write(json.dumps(row, ensure_ascii=False, default=str) + "\n")
    counts = Counter(reasons.values())
    removed: dict[str, int | None] = {reason: counts[reason] for reason in REASONS}
    return {
        "output": str(output),
        "rows_kept": rows[True],
        "rows_removed": rows[False],
        "photos_kept": len(ours) - len(reasons),
        "photos_removed": removed if images else removed | {"near_duplicate": None},  # None: not looked for
    }


def _marked(table: Table) -> Marked:
    marked: Marked = defaultdict(set)
    table.log_splits()
    for _, photos in _photo_rows(table):
        for name, marks in photos.items():
            marked[name] |= marks
    if not marked:
        raise UserError(f"{table.name} is empty: it has no rows of data.")
    return marked


def _photo_rows(table: Table) -> Iterator[tuple[Row, Marked]]:
    ours = table.their_names(_COLUMNS)
    for number, row in table.rows(ours):
        cells = {ours[plain_name(name)]: cell for name, cell in row.items() if plain_name(name) in ours}
        try:
            named = [cells["image"]] if cells.get("image") is not None else as_list(listed(cells.get("images"), None))
            names = [parse_image(cell) for cell in named or [] if not is_empty(cell)]
            if not names or any(map(is_embedded, names)):
                raise UserError("`image` must name a photo; map another column with --column image=NAME")
        except (ValueError, OSError) as error:
            raise UserError(f"{table.name}, row {number}: {error}.") from error
        photos: Marked = {name: set(_marks_in_name(name)) for name in names}
        for column in cells.keys() & _COLUMNS[2:]:
            items = as_list(cells[column]) or [cells[column]]
            for place, name in enumerate(names):
                own = [items[place]] if len(items) == len(names) else items
                photos[name].update(mark for item in own if (mark := _mark(column, str(item))))
        yield row, photos


def _marks_in_name(name: str) -> Iterator[Mark]:
    for kind, pattern in (("coco", _COCO_NAME), ("flickr", _FLICKR_RECORD)):
        if found := pattern.search(name):
            yield kind, found[1].lstrip("0")


def _mark(column: str, cell: str) -> Mark | None:
    if column.endswith("_id"):
        return (column.removesuffix("_id"), found[1]) if (found := _ID.fullmatch(cell)) else None
    if found := _FLICKR_URL.search(cell):  # a photo has one id, but a URL for each server and size
        return "flickr", found[1] or found[2]
    return ("url", cell.strip().split("://")[-1]) if re.search(r"\w\.\w", cell) else None


def _namesakes(ours: Marked, theirs: Marked, table: str, must_tell: bool) -> dict[str, str]:
    """Our photos to the evaluation photos of the same name, unless their ids or URLs differ."""

    def fits(names: list[str], keys: Marked, marked: Marked) -> Iterator[tuple[str, str]]:
        known = list(keys)
        places = match_places([_FLICKR_RECORD.sub(r"\1", name) for name in names], known).to_pylist()
        for name, place in zip(names, places, strict=True):
            if name in keys or place not in (None, AMBIGUOUS):
                yield name, name if name in keys else known[place]
            elif place == AMBIGUOUS and must_tell and not marked[name]:
                raise UserError(
                    f"Comparing with {table}: '{name}' could be several photos. Give --images to compare the pictures, "
                    f"or write whole paths or a `coco_id` or `url` column."
                )

    def differ(first: set[Mark], second: set[Mark]) -> bool:
        return not first & second and bool({kind for kind, _ in first} & {kind for kind, _ in second})

    numbers = [name for name in ours if PurePosixPath(name).suffix in ("", ".npz")]
    pairs = [*((own, other) for other, own in fits(list(theirs), ours, theirs)), *fits(numbers, theirs, ours)]
    return {own: other for own, other in pairs if not differ(ours[own], theirs[other])}


def _copies(names: Collection[str], photos: Photos, known: Mapping[str, bytes]) -> Iterator[tuple[str, bool]]:
    if not known:
        raise UserError("None of the evaluation photos can be read.")
    ours, others = _thumbnails(names, photos), as_thumbnails(known.values())
    while part := dict(islice(ours, _COMPARED_AT_ONCE)):
        yield from zip(part, have_near_duplicate(as_thumbnails(part.values()), others), strict=True)


def _thumbnails(names: Collection[str], photos: Photos) -> Iterator[tuple[str, bytes]]:
    with open_photos(photos) as readers:
        names_of = defaultdict(list)
        for name, key in zip(names, find_keys(names, readers, lambda _: "", str(photos)).to_pylist(), strict=True):
            names_of[key].append(name)
        for key in tqdm([key for key in readers if key in names_of], "Comparing", unit="photo", delay=3):
            try:
                found = traits_of(readers[key]()).thumbnail
            except Exception as error:  # Pillow's decoders raise many kinds of error on a damaged file
                logger.warning("%s cannot be read (%s), so it is compared by name, id and URL alone.", key, error)
            else:
                yield from ((name, found) for name in names_of[key])
