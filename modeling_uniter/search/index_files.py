"""The files of a search index, which docs/formats.md describes, and those in the cache that read its queries."""

import json
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NotRequired, Self, TypedDict

import numkong
import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from ..data.shards import FORMAT_VERSION, Manifest, Shard, ShardedFolder, cells_at, read_listing
from ..data.table_files import plain_name
from ..processing.graphs import graphs_folder, saved_text_tower
from ..runtime.errors import UserError
from ..runtime.files import PathLike, digest, file_stamp, places_to_try
from ..tasks.ranking import Query, Steps, Things, code_digest, graph_steps, in_threads

logger = logging.getLogger(__name__)

FORMAT = "uniter-index"
MANIFEST, REGIONS, FITTED_MODEL = "index.json", "regions", "model"
GONE = "gone/regions"  # deep enough that the index is not taken for a folder of two stores
SHARD_ROWS = 16_384
REMADE = "%s is damaged, and is made again."
KEPT_MAPPED = 200_000  # rows. The pages of a larger shelf would fill the process


class Row(TypedDict):
    """Of a user's table, with its other columns as `fields`."""

    text: NotRequired[str]
    fields: dict[str, object]


class Entry(Row):
    """What a hit is made of. With several rows, `tables` has them all, and the rest is of each one's first."""

    image: str
    tables: NotRequired[list[list[Row]]]
    is_copy: NotRequired[bool]  # the tables name another file of the photo


def entry_of(image: str, tables: list[list[Row]]) -> Entry:
    entry: Entry = {"image": image, **joined(rows[0] for rows in tables)}
    return entry | {"tables": tables} if sum(map(len, tables)) > 1 else entry


def tables_of(entry: Entry) -> list[list[Row]]:
    return entry.get("tables") or [[joined([entry])]]


def joined(rows: Iterable[Row]) -> Row:
    """Rows of different tables as one. Of a column that several have, the first cell that is filled counts."""
    texts, fields = [], dict[str, object]()
    for row in rows:
        texts += [row["text"]] if "text" in row else []
        fields |= {name: cell for name, cell in row["fields"].items() if is_blank(fields.get(name))}
    return Row(text=texts[0], fields=fields) if texts else Row(fields=fields)


def cells_of(row: Row) -> dict[str, object]:
    """By the plain names of their columns."""
    cells = {plain_name(name): cell for name, cell in row["fields"].items()}
    return cells | {"text": row["text"]} if "text" in row else cells


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def read_manifest(folder: Path, or_new: bool = False) -> Manifest:
    fields = {"model": str, "probe": dict, "sources": list, "photos": list, "texts": list, "checksums": dict}
    if or_new and not (folder / MANIFEST).exists():
        return {"format": FORMAT, "format_version": FORMAT_VERSION} | {name: kind() for name, kind in fields.items()}
    return read_listing(folder / MANIFEST, FORMAT, "an index", "uniter index", fields)


class Shelf:
    """The photos or the texts of an index: memory-mapped shards of `key`, `fingerprint`, `fields` and arrays.

    With `mend`, it does without the shards that will not open, so that an update makes their rows again.
    """

    def __init__(self, folder: Path, kind: str, manifest: Manifest, mend: bool = False) -> None:
        self.kind, self.shards = kind, list[Shard]()
        for name in manifest[kind]:
            try:
                self.shards.append(Shard.listed(folder, name, manifest))
            except UserError as error:
                if not mend:
                    raise UserError(f"{error} `uniter index` makes it again, without extracting.") from error
                logger.warning(REMADE, folder / name)
                if not manifest.get("rows"):
                    logger.warning("This index kept the tables' rows only there. Give them again with --data.")

    def drop_damaged(self) -> None:
        """A shard of which only the vectors are damaged opens, and has its entries until now."""
        for shard in list(self.shards):
            try:
                shard.check()
            except UserError:
                logger.warning(REMADE, shard.path)
                self.shards.remove(shard)
            shard.release()

    def __len__(self) -> int:
        return sum(len(shard.table) for shard in self.shards)

    def each_entry(self) -> Iterator[Entry]:
        return (json.loads(fields) for shard in self.shards for fields in shard.table["fields"].to_pylist())

    def column(self, name: str) -> pa.ChunkedArray:
        return pa.chunked_array([chunk for shard in self.shards for chunk in shard.table[name].chunks], pa.string())

    def entries_at(self, rows: np.ndarray) -> list[Entry]:
        return list(map(json.loads, cells_at(self.column("fields"), rows)))

    def vectors_at(self, rows: np.ndarray) -> np.ndarray:
        starts = np.cumsum([0, *(len(shard.table) for shard in self.shards)])
        owners = starts.searchsorted(rows, "right") - 1
        return np.stack(
            [vectors_of(self.shards[own])[row - starts[own]] for own, row in zip(owners, rows, strict=True)]
        )

    def vectors_by_text(self) -> dict[str, np.ndarray]:
        vectors = (vector for shard in self.shards for vector in vectors_of(shard))
        return {entry["text"]: vector for entry, vector in zip(self.each_entry(), vectors, strict=True)}

    def compare(self, vectors: np.ndarray, metric: Literal["dot", "sqeuclidean"] = "dot") -> np.ndarray:
        """Q,N for Q,D vectors. NumKong reads half precision as it lies, at the speed of memory."""
        wanted = vectors.astype(np.float16)

        def compared(shard: Shard) -> np.ndarray:
            found = np.asarray(numkong.cdist(vectors_of(shard), wanted, metric=metric, out_dtype="float32"))
            if len(self) > KEPT_MAPPED:
                shard.release()
            return found

        return np.ascontiguousarray(np.concatenate(list(in_threads(compared, self.shards))).T)

    @cached_property
    def things(self) -> Things | None:
        """Only a descendant of the starter keeps them."""
        are_kept = all("things" in shard.table.column_names for shard in self.shards)
        return Things([vectors_of(shard, "things") for shard in self.shards]) if are_kept else None

    def add(
        self, folder: ShardedFolder, columns: Mapping[str, Sequence[str]], arrays: Mapping[str, np.ndarray]
    ) -> None:
        """Write a shard whose rows replace those of the same keys. The manifest must then list the shards."""
        self.remove(folder, columns["key"])
        packed = {
            name: pa.FixedSizeListArray.from_arrays(values.astype(np.float16).ravel(), values.shape[1])
            for name, values in arrays.items()
        }
        table = pa.table({**columns, **packed})
        # Many small additions would otherwise leave many small files for every query to visit.
        alike = (shard for shard in self.shards if shard.table.schema == table.schema)
        if small := next((shard for shard in alike if len(shard.table) + len(table) <= SHARD_ROWS), None):
            small.check()
            self.shards.remove(small)
            table = pa.concat_tables([small.table, table]).combine_chunks()
        self.shards.append(folder.write(self.kind, table.schema, table.to_batches()))

    def remove(self, folder: ShardedFolder, keys: Collection[str]) -> None:
        self.shards = folder.without(self.shards, keys)


def vectors_of(shard: Shard, column: str = "vector") -> np.ndarray:
    shard.check()
    return shard.table[column].chunk(0).flatten().to_numpy().reshape(len(shard.table), -1)


class Found(TypedDict):
    box: list[float]
    words: str


def found_box(box: Any, words: str) -> Found:
    return {"box": [round(edge, 1) for edge in box.tolist()], "words": words}


class Reader:
    """What a descendant of the starter needs to search by a text. `tokenizer` is in JSON, and cuts at `limit`."""

    def __init__(self, steps: Steps, tokenizer: str, limit: int, vector_of: Callable[[str], np.ndarray]) -> None:
        self.steps, self.tokenizer, self.vector_of = steps, Tokenizer.from_str(tokenizer), vector_of
        self.tokenizer.enable_truncation(limit)
        self.tokenizer.no_padding()

    def __call__(self, text: str) -> tuple[Query, list[str]]:
        """With the words that name each of its things."""
        encoded = self.tokenizer.encode(text)
        query = Query(self.steps, np.array(encoded.ids, np.int64), self.vector_of(text))
        spans = (np.array(encoded.offsets)[tokens > 0] for tokens in query.claims["tokens"])
        return query, [text[own.min() : own.max()] if len(own) else "" for own in spans]

    @staticmethod
    def note_of(folder: Path, manifest: Manifest, model: PathLike | None, extractor: object) -> Path:
        """Where it is noted that this model suits such an index. A change to its files or our code gives another."""
        places = [str(model)] if model else places_to_try(manifest["model"], manifest.get("model_relative"), folder)
        starters = str(Path(__file__).parents[1] / "checkpoints" / "starters")
        files = [sorted(map(str, map(file_stamp, Path(place).glob("[!.]*")))) for place in (*places, starters)]
        made_from = digest(list(map(os.path.basename, places)), files, manifest["probe"], extractor, code_digest())
        return graphs_folder().with_name("readers") / f"{made_from}.json"

    @staticmethod
    def save(note: Path, *parts: object) -> None:
        """The identity of its graphs, its tokenizer and limit, and its extractor's settings."""
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(json.dumps(parts))

    @classmethod
    def saved(cls, note: Path, otherwise: Steps) -> Self | None:
        with suppress(OSError, ValueError):  # it is missing, or not yet whole
            identity, tokenizer, limit, extractor = json.loads(note.read_bytes())
            if tower := saved_text_tower(extractor):
                return cls(graph_steps(identity, otherwise), tokenizer, limit, lambda text: tower([text])[0])
        return None
