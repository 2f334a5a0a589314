"""Frozen networks as ONNX graphs, and texts as vectors: made once, kept on disk, and run without PyTorch."""

import hashlib
import json
import logging
import os
import shutil
import sqlite3
import threading
import unicodedata
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import constants

from .errors import UserError

logger = logging.getLogger(__name__)

# Else ONNX Runtime, as it starts, gives the machine an identifier and reports to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

VERSION = 1  # raise it whenever the same weights would give another graph
GRAPH, SIZES, REFUSAL = "graph.onnx", "sizes.json", "refusal.txt"
RUNTIMES = ("auto", "torch")
RUNTIME_VARIABLE = "UNITER_RUNTIME"
MAKERS = ("torch", "transformers", "onnxscript", "onnxruntime")  # a refusal holds for their versions
SLOWER_REWRITES = ["SkipLayerNormFusion", "QDQPropagationTransformer"]  # each makes one of our steps far slower
KEPT_BYTES = 2e9  # of the graphs of one name. A fine-tuned model's take 130 MB, and must not push out the towers

PIECES, LAYOUT = "tokenizer.model", "layout.json"  # beside a text tower's graph
READ_CHARACTERS = 20_000
REMEMBERED_TEXTS, STORED_TEXTS = 1 << 16, 1 << 20  # 100 MB of memory, and 1.7 GB of disk
TEXTS_AT_ONCE = 256  # read or written
BUSY_SECONDS = 2

Encode = Callable[[list[str]], np.ndarray]
Key = Sequence[object]  # a name, then all that tells the graph from others


class Unfit(Exception):
    """A network does not export, or its graph does not keep its answers."""


def chosen_runtime(runtime: str | None = None) -> str:
    """The one given, or else the process's."""
    chosen = runtime or os.environ.get(RUNTIME_VARIABLE) or "auto"
    if str(chosen).lower() not in RUNTIMES:
        source = "The runtime" if runtime else RUNTIME_VARIABLE
        raise UserError(f"{source} must be {' or '.join(RUNTIMES)}, not {chosen!r}.")
    return chosen.lower()


def use_runtime(runtime: str | None) -> None:
    """Choose for this process and those that it starts. None changes nothing."""
    os.environ[RUNTIME_VARIABLE] = chosen_runtime(runtime)


def runs_graphs(device: str = "cpu", runtime: str | None = None) -> bool:
    """A checkpoint's code also runs where ONNX Runtime is absent."""
    return chosen_runtime(runtime) == "auto" and device.startswith("cpu") and find_spec("onnxruntime") is not None


def graphs_folder() -> Path:
    return Path(constants.HF_ASSETS_CACHE, "modeling_uniter", "graphs")


def name_of(key: Key) -> str:
    digest = hashlib.sha256(repr([VERSION, *map(str, key)]).encode()).hexdigest()
    return f"{key[0]}-{digest[:16]}".replace(" ", "-")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, int(asked) or cores) if asked.isdecimal() else cores


class Graph:
    """Arrays in by name, and a list of arrays out. Threads and forked processes may share it."""

    def __init__(self, folder: Path, threads: Callable[[], int] = usable_cores) -> None:
        self.folder, self.threads = folder, threads
        self._sessions: dict[tuple[int, int], Any] = {}
        self._turns: dict[int, threading.Lock] = {}
        self._session()

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return self._session().run(None, inputs)

    def by_names(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Its named outputs, from those of `arrays` that it takes."""
        session = self._session()
        outputs = session.run(None, {node.name: arrays[node.name] for node in session.get_inputs()})
        return {node.name: values for node, values in zip(session.get_outputs(), outputs, strict=True)}

    def _session(self) -> Any:
        """A session's threads are fixed, and a fork leaves them behind."""
        threads, process = self.threads(), os.getpid()
        key = threads, process if threads > 1 else 0
        with self._turns.setdefault(process, threading.Lock()):
            if key not in self._sessions:
                runtime = import_module("onnxruntime")
                runtime.disable_telemetry_events()  # the program may have imported it before this file
                options = runtime.SessionOptions()
                options.intra_op_num_threads, options.log_severity_level = threads, 4
                options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs
                self._sessions[key] = runtime.InferenceSession(
                    self.folder / GRAPH, options, ["CPUExecutionProvider"], disabled_optimizers=SLOWER_REWRITES
                )
            return self._sessions[key]


def cached_graph(
    key: Key, make: Callable[[Path], None] | None = None, threads: Callable[[], int] = usable_cores
) -> Graph | None:
    """The graph kept under `key`, or None if there is none and none can be made.

    Args:
        make: Writes the graph, and any files that go with it, into an empty folder, or raises `Unfit`. It is called
            where the graph is missing or damaged, by one process of all that share the cache.
        threads: Says how many threads a call may use.
    """
    folder = graphs_folder() / name_of(key)
    if (graph := _opened(folder, threads)) or make is None or _is_refused(folder):
        return graph
    if not all(map(find_spec, MAKERS)):
        return None
    from huggingface_hub.utils import WeakFileLock  # slow to import

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(folder.parent / "making.lock"):  # for all: tracing is not thread-safe
            if not (graph := _opened(folder, threads)) and not _is_refused(folder):
                _make(folder, str(key[0]), make)
                _make_room(folder)
    except (OSError, ImportError) as error:
        logger.warning("The %s runs on PyTorch, since its faster graph cannot be made: %s", key[0], error)
    return graph or _opened(folder, threads)


def _make(folder: Path, name: str, make: Callable[[Path], None]) -> None:
    draft = folder.with_name("draft")
    shutil.rmtree(draft, ignore_errors=True)  # of a process that was killed
    draft.mkdir()
    logger.warning("Preparing a faster %s. This is done once.", name)
    try:
        try:
            make(draft)
            (draft / SIZES).write_text(json.dumps({file.name: file.stat().st_size for file in draft.iterdir()}))
        except Unfit as reason:
            logger.warning("The %s stays on PyTorch: %s", name, reason)
            shutil.rmtree(draft)
            draft.mkdir()
            (draft / REFUSAL).write_text(f"{_versions()}\n{reason}\n", "utf-8")
        for file in draft.iterdir():
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _make_room(newest: Path) -> None:
    """Delete the least recently opened of the graphs that have its name."""
    others = set(newest.parent.glob(newest.name.rpartition("-")[0] + "-*")) - {newest}
    size = 0
    for folder in [newest, *sorted(others, key=os.path.getmtime, reverse=True)]:
        size += sum(map(os.path.getsize, folder.iterdir()))
        if size > KEPT_BYTES and folder != newest:
            shutil.rmtree(folder, ignore_errors=True)


def _opened(folder: Path, threads: Callable[[], int]) -> Graph | None:
    with suppress(Exception):  # ONNX Runtime's errors share no other base class
        sizes = json.loads((folder / SIZES).read_text())
        if all((folder / name).stat().st_size == size for name, size in sizes.items()):
            with suppress(OSError):  # the cache may be read-only
                os.utime(folder)
            return Graph(folder, threads)
    return None


def _is_refused(folder: Path) -> bool:
    with suppress(OSError, ValueError, ImportError):
        return (folder / REFUSAL).read_text("utf-8").startswith(f"{_versions()}\n")
    return False


def _versions() -> str:
    return " ".join(map(metadata.version, MAKERS[:-1])) + " " + import_module(MAKERS[-1]).__version__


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
        vocabulary = (graph.folder / PIECES).read_bytes()
        self.pieces = import_module("sentencepiece").SentencePieceProcessor(model_proto=vocabulary)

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
