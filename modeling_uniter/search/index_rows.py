"""What users wrote about an index's photos. A photo is its content, and its rows belong to that, present or gone."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, TypedDict

import numpy as np
import pyarrow as pa

from ..data.examples import Examples
from ..data.keys import AMBIGUOUS, find_keys, match_places, require_own_photos
from ..data.shards import Manifest, Shard, ShardedFolder
from ..data.store import MANIFEST, RegionSource, RegionStore
from ..data.table_files import plain_name
from ..data.tables import IMAGE, TEXT, Table, input_rows, other_cells
from ..runtime.errors import UserError
from ..runtime.files import digest
from .index_files import REGIONS, SHARD_ROWS, Entry, Row, Shelf, cells_of, entry_of, is_blank, joined, tables_of

logger = logging.getLogger(__name__)

COLUMNS = (IMAGE, replace(TEXT, required=False, stand_in=None, one_example_each=True))


class Note(TypedDict):
    """One table's rows for one photo. `table` is a digest of the table, which says `name` and meant `key`."""

    table: str
    name: str
    key: str
    rows: list[Row]


class Given:
    """The tables of one update: their photos as `examples`, and for each of those its table's digest and its row."""

    def __init__(self, tables: Sequence[Table]) -> None:
        parts = [Examples.read("index", [table], COLUMNS) for table in tables]
        self.tables, self.examples, self.rows = tables, Examples.united(parts), list[tuple[str, Row]]()
        self.names: list[str] = self.examples.keys.to_pylist()  # of the photos, as written
        for table, part in zip(tables, parts, strict=True):
            cells = (other_cells(table, COLUMNS, row) for row in input_rows(table, COLUMNS, part.each("row")))
            pairs = zip(part.each("text"), cells, strict=True)
            own = [Row(fields=fields) if text is None else Row(text=text, fields=fields) for text, fields in pairs]
            content = digest(part.values("image"), own)[:16]
            self.rows += [(content, row) for row in own]

    def keys_among(
        self, present: Collection[str], others: Collection[str], renamed: Mapping[str, str], holder: str
    ) -> dict[str, str]:
        """The key for each name. One that is neither `present` nor among `others` is refused."""
        names = np.array([renamed.get(name, name) for name in self.names], object)
        absent = sorted(set(others).difference(present))
        places = match_places(names, absent).fill_null(AMBIGUOUS).to_numpy()
        is_exact = np.array([place != AMBIGUOUS and absent[place] == names[n] for n, place in enumerate(places)])
        is_absent = is_exact | (np.asarray(match_places(names, present).is_null()) & (places != AMBIGUOUS))
        rest = np.flatnonzero(~is_absent)
        names[rest] = find_keys(names[rest], present, self._where(rest), holder).to_pylist()
        names[is_absent] = [absent[place] for place in places[is_absent]]
        return dict(zip(self.names, names, strict=True))

    def require_own(self, keys: Mapping[str, str], source: RegionSource, holder: str) -> None:
        """Refuse any of these names that is shown to mean another photo than that of its key."""
        places = np.flatnonzero([keys.get(name) in source for name in self.names])
        names, found = self.examples.keys.take(places), pa.array([keys[self.names[n]] for n in places], pa.string())
        require_own_photos(names, found, source, self.examples.folders, self._where(places), holder)

    def _where(self, places: np.ndarray) -> Callable[[int], str]:
        return lambda n: self.examples.where_photo(places[n])


@dataclass
class Record:
    """Of one photo. It is gone if it has no `keys`."""

    keys: list[str] = field(default_factory=list)
    former_keys: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    def add(self, notes: Sequence[Note]) -> None:
        """A column that they fill replaces that column of earlier tables, unless those were about another file."""
        keys = {note["key"] for note in notes}
        cells = [cell for note in notes for row in note["rows"] for cell in cells_of(row).items()]
        named, filled = {name for name, _ in cells}, {name for name, cell in cells if not is_blank(cell)}
        others, kept = set(self.keys) - keys, []
        for note in self.notes:
            if note["key"] not in others:
                rows = (_without(row, filled, named) for row in note["rows"])
                note = note | {"rows": list({json.dumps(row): row for row in rows if cells_of(row)}.values())}
            kept += [note] * bool(note["rows"])
        self.notes = [*kept, *notes]

    def tables(self) -> Iterator[tuple[str, list[list[Row]], list[list[Row]]]]:
        """For each key, the tables that are its own, and those that it shares for columns that its own lack."""
        own, by_columns = defaultdict(list), dict[frozenset[str], list[Row]]()
        keys, plainest = set(self.keys), min(self.keys, key=lambda key: (len(key), key))
        for note in sorted(self.notes, key=lambda note: note["key"] not in keys):
            own[note["key"] if note["key"] in keys else plainest].append(note["rows"])
            by_columns.setdefault(_columns(note["rows"]), note["rows"])
        for key in self.keys:
            covered = frozenset[str]().union(*map(_columns, own[key]))
            shared = (rows for columns, rows in by_columns.items() if not columns <= covered)
            yield key, own[key], [[_without(row, covered, covered) for row in rows] for rows in shared]


class Records(dict[str, Record]):
    """By the photos' digests. The vectors' entries are made from them, and can be made again."""

    shard: Shard | None = None  # in which they were last saved

    @classmethod
    def read(cls, index: Path, manifest: Manifest, shelves: Sequence[Shelf] = ()) -> Self:
        if name := manifest.get("rows"):
            try:
                shard = Shard.listed(index, name, manifest)
                records = cls({row["key"]: Record(**json.loads(row["record"])) for row in shard.table.to_pylist()})
                records.shard = shard
                return records
            except UserError:
                logger.warning("%s is damaged. The rows of all but the photos that are gone are recovered.", name)
        if not (index / REGIONS / MANIFEST).exists():
            return cls()
        shelves = shelves or [Shelf(index, kind, manifest) for kind in ("photos", "texts")]
        return cls._of_entries(RegionStore(index / REGIONS).photos(), *shelves)

    @classmethod
    def _of_entries(cls, photo_of: Mapping[str, str], photos: Shelf, texts: Shelf) -> Self:
        """Format 1 kept only a photo's first row, and its rows with a text."""
        with_text, records = defaultdict[str, list[Row]](list), cls()
        for entry in texts.each_entry():
            with_text[entry["image"]].append(tables_of(entry)[0][0])
        first = {entry["image"]: entry for entry in photos.each_entry()}
        for key in filter(photo_of.__contains__, first | with_text):
            entry = first.get(key, Entry(image=key, fields={}))
            rows = [row for row in [joined([entry])] if cells_of(row) and row not in with_text[key]] + with_text[key]
            record = records.setdefault(photo_of[key], Record())
            record.keys.append(key)
            for its in [] if entry.get("is_copy") else entry.get("tables", [rows]):
                record.notes += [Note(table="", name=key, key=key, rows=its)] * bool(its)
        return records

    def save(self, folder: ShardedFolder) -> str:
        """Write a shard, if they have changed. The manifest must then list its name."""
        records = [json.dumps(vars(record)) for record in self.values()]
        table = pa.table([list(self), records], pa.schema({"key": pa.string(), "record": pa.string()}))
        if not (self.shard and self.shard.table.equals(table)):
            if self.shard:  # so that it is deleted, even in a copy of the index that lacks the hidden files
                folder.owned.claim(self.shard.path.name)
            self.shard = folder.write("rows", table.schema, table.to_batches(SHARD_ROWS))
        return self.shard.path.name

    def photos(self) -> dict[str, str]:
        """The photo under each key."""
        return {key: photo for photo, record in self.items() for key in record.keys}

    def former_photos(self) -> dict[str, str]:
        return {key: photo for photo, record in self.items() for key in record.former_keys}

    def gone(self) -> set[str]:
        return {photo for photo, record in self.items() if not record.keys}

    def follow(self, now: Mapping[str, str], is_edit: Callable[[str, str], bool | None]) -> dict[str, int]:
        """Take `now` as the photo under each key, and count the files that have moved or gone.

        Args:
            is_edit: Whether a photo is the earlier one edited, where the two files themselves tell.
        """
        before = self.photos()
        arrived = Counter(photo for key, photo in now.items() if before.get(key) != photo)
        counts, was_known, has_arrived = {"moved": 0, "removed": 0}, set(self), set(arrived)
        for key, earlier in before.items():
            if (photo := now.get(key)) == earlier:
                continue
            if arrived[earlier]:
                arrived[earlier] -= 1
                counts["moved"] += 1
            else:
                counts["removed"] += photo is None
            if photo and self[earlier].notes and not (record := self.setdefault(photo, Record())).keys:
                # Failing other evidence, a new photo is an edit unless the earlier one has turned up elsewhere.
                verdict = is_edit(earlier, photo)
                if verdict or (verdict is None and photo not in was_known and earlier not in has_arrived):
                    others = set(self[earlier].keys) - {key}
                    own = [note for note in self[earlier].notes if note["key"] not in others]
                    record.add(own or self[earlier].notes)
        for record in self.values():
            earlier_keys = dict.fromkeys([*record.former_keys, *record.keys])
            record.keys, record.former_keys = [], [key for key in earlier_keys if key not in now]
        for key in now:
            self.setdefault(now[key], Record()).keys.append(key)
        return counts

    def add(self, given: Given, keys: Mapping[str, str]) -> None:
        """A table that was given before means the photos that it meant then, whatever they are called by now."""
        photo_of, meant = self.former_photos() | self.photos(), defaultdict(list)
        for photo, record in self.items():
            for note in record.notes:
                meant[note["table"], note["name"]].append((photo, note["key"]))
        rows_of, notes, stale = defaultdict(list), defaultdict[str, list[Note]](list), []
        for name, (table, row) in zip(given.examples.each("image"), given.rows, strict=True):
            rows_of[table, name].append(row)
        for (table, name), rows in rows_of.items():
            named = [(photo_of[keys[name]], keys[name])] if keys[name] in photo_of else []  # none if it is unreadable
            photos = dict(meant.get((table, name), named))
            stale += [name for photo, _ in named if photo not in photos]
            for photo, key in photos.items():
                notes[photo].append(Note(table=table, name=name, key=key, rows=rows))
        for photo, its in notes.items():
            self[photo].add(its)
        if stale:
            message = "%d names in the table, such as %s, are now other photos'. It is unchanged, so its rows stay."
            logger.warning(message, len(stale), stale[0])

    def adopt(self, other: "Records") -> None:
        """The rows that another index has for these photos, unless this one has its own."""
        for photo in self.keys() & other.keys():
            self[photo].notes = self[photo].notes or other[photo].notes

    def prune(self, unseen: Callable[[], Collection[str]]) -> int:
        """Forget those that are gone, and not merely in a file that is `unseen` so far."""
        gone = self.gone()
        gone.difference_update(unseen() if any(self[photo].notes for photo in gone) else ())
        for photo in gone:
            del self[photo]
        return len(gone)

    def entries(self) -> tuple[dict[str, Entry], dict[str, Entry]]:
        """Those of the photos that are present, and of their texts."""
        photos, texts = {}, {}
        for record in (record for record in self.values() if record.keys):
            for key, own, shared in record.tables():
                photos[key] = entry_of(key, [*own, *shared])
                if shared and not own:
                    photos[key]["is_copy"] = True
                textless = [rows for rows in (*own, *shared) if TEXT.name not in _columns(rows)]
                for place, row in enumerate(row for rows in own for row in rows if "text" in row):
                    texts[json.dumps([key, place])] = entry_of(key, [[row], *textless])
        return photos, texts


def _columns(rows: Sequence[Row]) -> frozenset[str]:
    return frozenset(name for row in rows for name, cell in cells_of(row).items() if not is_blank(cell))


def _without(row: Row, filled: Collection[str], named: Collection[str]) -> Row:
    fields = {
        name: cell
        for name, cell in row["fields"].items()
        if plain_name(name) not in (named if is_blank(cell) else filled)
    }
    return Row(text=row["text"], fields=fields) if "text" in row and TEXT.name not in filled else Row(fields=fields)
