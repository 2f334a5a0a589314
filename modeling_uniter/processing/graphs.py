"""Frozen networks as ONNX graphs: made once, kept in the assets cache, and run without PyTorch or Transformers."""

import hashlib
import json
import logging
import os
import shutil
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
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
AUTO, TORCH = RUNTIMES = ("auto", "torch")
RUNTIME_VARIABLE = "UNITER_RUNTIME"
MAKERS = ("torch", "transformers", "onnxscript", "onnxruntime")  # a refusal holds for their versions
SLOWER_REWRITES = ["SkipLayerNormFusion", "QDQPropagationTransformer"]  # each makes one of our steps far slower

Key = Sequence[object]  # a name, then all that tells the graph from others


class Unfit(Exception):
    """A network does not export, or its graph does not keep its answers."""


def chosen_runtime(runtime: str | None = None) -> str:
    """The one given, or else the process's."""
    chosen = runtime or os.environ.get(RUNTIME_VARIABLE) or AUTO
    if str(chosen).lower() not in RUNTIMES:
        source = "The runtime" if runtime else RUNTIME_VARIABLE
        raise UserError(f"{source} must be {' or '.join(RUNTIMES)}, not {chosen!r}.")
    return chosen.lower()


def use_runtime(runtime: str | None) -> None:
    """Choose for this process and those that it starts. None changes nothing."""
    os.environ[RUNTIME_VARIABLE] = chosen_runtime(runtime)


def runs_graphs(device: str = "cpu", runtime: str | None = None) -> bool:
    """A checkpoint's code also runs where ONNX Runtime is absent."""
    return chosen_runtime(runtime) == AUTO and device.startswith("cpu") and find_spec("onnxruntime") is not None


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


def _opened(folder: Path, threads: Callable[[], int]) -> Graph | None:
    with suppress(Exception):  # ONNX Runtime's errors share no other base class
        if all(
            (folder / name).stat().st_size == size for name, size in json.loads((folder / SIZES).read_text()).items()
        ):
            return Graph(folder, threads)
    return None


def _is_refused(folder: Path) -> bool:
    with suppress(OSError, ValueError, ImportError):
        return (folder / REFUSAL).read_text("utf-8").startswith(f"{_versions()}\n")
    return False


def _versions() -> str:
    return " ".join(map(metadata.version, MAKERS[:-1])) + " " + import_module(MAKERS[-1]).__version__
