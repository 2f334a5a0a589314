"""Texts as vectors, with neither PyTorch nor Transformers: the text tower's graph, and the vectors kept on disk."""

import hashlib
import json
import sqlite3
import unicodedata
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from huggingface_hub import constants

from .graphs import Graph, Key, cached_graph, name_of, runs_graphs, usable_cores

PIECES, LAYOUT = "tokenizer.model", "layout.json"  # beside the graph
READ_CHARACTERS = 20_000
REMEMBERED_TEXTS, STORED_TEXTS = 1 << 16, 1 << 20  # 100 MB of memory, and 1.7 GB of disk
TEXTS_AT_ONCE = 256  # read or written
BUSY_SECONDS = 2

Encode = Callable[[list[str]], np.ndarray]


def plain(text: str) -> str:
    """As the tower was trained on it. It reads only the start, and tokenising all of a huge one takes gigabytes."""
    start = text.lstrip()[:READ_CHARACTERS].encode(errors="replace").decode()
    return " ".join(unicodedata.normalize("NFC", start).lower().split())


class TextVectors:
    """A text tower that encodes each text once.

    Args:
        key: Tells its vectors from those of other weights, and of the same in another precision.
    """

    def __init__(self, key: Key, width: int, encode: Encode) -> None:
        self.width, self.encode = width, encode
        self.file = Path(constants.HF_ASSETS_CACHE, "modeling_uniter", "texts", name_of(key) + ".sqlite")
        self.remembered: dict[bytes, bytes] = {}

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """N,D of unit length, in float32 but rounded as stored regions are. An empty text's is all zeros."""
        vectors = np.zeros((len(texts), self.width), np.float32)
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            part = list(map(plain, texts[start : start + TEXTS_AT_ONCE]))
            digests = {text: hashlib.blake2b(text.encode(), digest_size=16).digest() for text in part if text}
            found = self._find({digest: text for text, digest in digests.items()})
            for place, text in enumerate(part, start):
                if text:
                    vectors[place] = np.frombuffer(found[digests[text]], "<f2")
        return vectors

    def _find(self, texts: dict[bytes, str]) -> dict[bytes, bytes]:
        if len(self.remembered) > REMEMBERED_TEXTS:
            self.remembered.clear()
        found = {digest: vector for digest in texts if (vector := self.remembered.get(digest))}
        if unknown := [digest for digest in texts if digest not in found]:
            found |= self._read(unknown)
        if new := [digest for digest in texts if digest not in found]:
            vectors = self.encode([texts[digest] for digest in new]).astype("<f2")
            made = {digest: vector.tobytes() for digest, vector in zip(new, vectors, strict=True)}
            self._write(made)
            found |= made
        self.remembered |= found
        return found

    def _read(self, digests: list[bytes]) -> dict[bytes, bytes]:
        query = f"SELECT digest, vector, checksum FROM texts WHERE digest IN ({','.join('?' * len(digests))})"
        with suppress(sqlite3.Error, TypeError), closing(sqlite3.connect(self.file, BUSY_SECONDS)) as database:
            rows = database.execute(query, digests)
            return {digest: vector for digest, vector, checksum in rows if zlib.crc32(digest + vector) == checksum}
        return {}

    def _write(self, vectors: dict[bytes, bytes]) -> None:
        """The oldest make room. No connection is kept open, since one must not cross a fork."""
        rows = [(digest, vector, zlib.crc32(digest + vector)) for digest, vector in vectors.items()]
        with suppress(OSError):
            self.file.parent.mkdir(0o700, parents=True, exist_ok=True)  # a vector tells much of its text
            try:
                with closing(sqlite3.connect(self.file, BUSY_SECONDS)) as database, database:
                    database.executescript("PRAGMA page_size = 16384; PRAGMA synchronous = OFF")
                    database.execute("CREATE TABLE IF NOT EXISTS texts (digest BLOB UNIQUE, vector BLOB, checksum INT)")
                    database.executemany("REPLACE INTO texts VALUES (?, ?, ?)", rows)
                    database.execute("DELETE FROM texts WHERE rowid <= last_insert_rowid() - ?", [STORED_TEXTS])
            except sqlite3.OperationalError:  # busy, full or read-only
                pass
            except sqlite3.DatabaseError:  # damaged
                self.file.unlink()


class TextGraph:
    """SentencePiece reads the vocabulary in a twentieth of the time and memory that `tokenizer.json` takes."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.layout = graph, json.loads((graph.folder / LAYOUT).read_text())
        self.pieces = import_module("sentencepiece").SentencePieceProcessor(
            model_proto=(graph.folder / PIECES).read_bytes()
        )

    def ids(self, text: str) -> list[int]:
        length = self.layout["length"]
        ids = [*self.pieces.encode(text)[: length - 1], self.pieces.eos_id()]
        return ids + [self.layout["padding"]] * (length - len(ids))

    def __call__(self, texts: list[str]) -> np.ndarray:
        return np.concatenate([self.graph({"ids": np.array([self.ids(text)], np.int64)})[0] for text in texts])


def text_graph(
    revision: object, make: Callable[[Path], None] | None = None, threads: Callable[[], int] = usable_cores
) -> TextVectors | None:
    """Of the weights with that exact revision. The rest is as for `cached_graph`."""
    key = "text tower", revision
    if not find_spec("sentencepiece") or (graph := cached_graph(key, make, threads)) is None:
        return None
    encode = TextGraph(graph)
    return TextVectors(key, encode.layout["width"], encode)


def saved_text_tower(settings: Mapping[str, object], runtime: str | None = None) -> TextVectors | None:
    """What `text_vectors` of the extractor with these settings gives on a CPU, if a call of that has made a graph."""
    return text_graph(settings.get("backbone_revision")) if runs_graphs("cpu", runtime) else None
