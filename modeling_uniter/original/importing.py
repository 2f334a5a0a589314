"""`uniter import` as a function: the original's data in our formats, streamed and resumable."""

import hashlib
import tarfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from tqdm.auto import tqdm

from ..data.photos import image_key
from ..data.store_writer import StoreWriter, write_dataset_state
from ..processing.bottom_up import CLASS_NAMES
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import PathLike, read_json, remove_drafts, replacing, sole_writer, write_json
from ..runtime.stopping import stops_deferred
from ..tasks.vqa import read_answer_list
from .databases import DATA_FILE
from .feature_tsv import tsv_lines, tsv_regions
from .image_db import ImageRecords, is_image_database
from .region_records import Record, Selection, decode_record, is_annotated, record_regions, region_count
from .text_db import ROWS_PER_VISIT, TextDatabase, is_text_database

ROWS_PER_SHARD = 200_000
ORIGIN = ".origin.json"


class Entry(NamedTuple):
    key: str
    fingerprint: str
    read: Callable[[], Regions]  # not called for photos that the store already has


def import_original(
    source: PathLike,
    output_dir: PathLike,
    *,
    answers: Any = None,
    task: str | None = None,
    conf_th: float | None = None,
    min_bb: int | None = None,
    max_bb: int | None = None,
    num_bb: int | None = None,
) -> dict[str, Any]:
    """Write a region store or a table, and return the counts. Running it again continues where it stopped.

    Args:
        source: An image LMDB, a folder of npz files or a bottom-up TSV file, which give a store; or a text LMDB,
            which gives a table.
        answers: For VQA's texts, the answer list or the folder of a VQA run.
        task: "vqa" or "entailment", where a text database could be either.
        conf_th, min_bb, max_bb, num_bb: The original's rule for selecting regions; by default 0.2, 10, 100 and 36.
    """
    path = Path(source)
    if is_text_database(path):
        names = None if answers is None else read_answer_list(answers)
        return _import_texts(TextDatabase(path, task, lambda: names), Path(output_dir), names)
    selection = Selection.from_options({"conf_th": conf_th, "min_bb": min_bb, "max_bb": max_bb, "num_bb": num_bb})
    return _import_regions(_entries(path, selection), path, Path(output_dir))


def _fingerprint(file: Path, *settings: Any) -> str:
    """Hashing the content would make resuming as slow as starting again."""
    status = file.stat()
    return hashlib.sha256(repr((status.st_size, status.st_mtime_ns, *settings)).encode()).hexdigest()[:32]


def _entries(path: Path, selection: Selection | None) -> Iterator[Entry]:
    def selected(key: str, read: Callable[[], Record], rule: Selection | None) -> Regions:
        record = read()
        return record_regions(record, region_count(key, record, rule))

    def npz_record(file: Path) -> Record:
        return decode_record(file.read_bytes(), str(file))

    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if is_image_database(path):
        records = ImageRecords(path, selection)
        fingerprint = _fingerprint(records.folder / DATA_FILE, records.selection)
        for key in records.keys():  # noqa: SIM118
            yield Entry(key, fingerprint, partial(selected, key, partial(records.record, key), records.selection))
    elif path.is_dir() or path.suffix.lower() == ".npz":
        rule = selection or Selection()
        for file in sorted(path.rglob("[!.]*.[nN][pP][zZ]")) if path.is_dir() else [path]:
            key = file.relative_to(path).as_posix() if path.is_dir() else file.name
            yield Entry(key, _fingerprint(file, rule), partial(selected, key, partial(npz_record, file), rule))
    elif path.stat().st_size and tarfile.is_tarfile(path):
        raise UserError(f"{path} is a tar archive. Unpack it, and give the folder that it holds.")
    elif selection is not None:
        raise UserError(f"{path} holds regions that are already selected. Leave out the selection options.")
    else:
        fingerprint = _fingerprint(path)
        for number, key, cells in tsv_lines(path):
            yield Entry(key, fingerprint, partial(tsv_regions, cells, f"{path}, row {number}"))


def _import_regions(entries: Iterator[Entry], source: Path, output_dir: Path) -> dict[str, Any]:
    counts = {"imported": 0, "unchanged": 0}
    writer = None
    with ExitStack() as stack:
        for entry in tqdm(entries, "Importing", unit="photo", mininterval=1):
            if writer is None:  # the first record tells what the features are
                first = entry.read()
                has_names = (
                    first.extractor and first.class_probs is not None and first.class_probs.shape[1] == len(CLASS_NAMES)
                )
                writer = stack.enter_context(
                    StoreWriter(output_dir, first.extractor, CLASS_NAMES if has_names else None)
                )
            if writer.fingerprints.get(key := image_key(entry.key)) == entry.fingerprint:
                counts["unchanged"] += 1
            else:
                writer.add(key, entry.read(), entry.fingerprint, is_annotated(key))
                counts["imported"] += 1
    if writer is None:
        raise UserError(
            f"{source} holds nothing to import. Give an LMDB, a folder of npz files or a bottom-up TSV file."
        )
    return {"store": str(output_dir), "photos": len(writer.fingerprints)} | counts


def _import_texts(texts: TextDatabase, folder: Path, answers: list[str] | None) -> dict[str, Any]:
    """Shards stay hidden until all are written, so that an unfinished table cannot be mistaken for a whole one."""
    origin = _fingerprint(texts.path / DATA_FILE, texts.task, answers, ROWS_PER_SHARD)
    next(iter(texts))  # a missing answer list is refused before anything is written
    is_ours = (folder / ORIGIN).exists() and read_json(folder / ORIGIN) == origin
    if not is_ours and any(not entry.name.startswith(".") for entry in folder.glob("*")):
        raise UserError(f"{folder} holds other files, or another import. Choose an empty folder.")
    starts = {f"rows-{start // ROWS_PER_SHARD:05d}.arrow": start for start in range(0, len(texts.ids), ROWS_PER_SHARD)}
    imported = 0
    with sole_writer(folder):
        for stale in [] if is_ours else folder.glob(".rows-*"):
            stale.unlink()
        remove_drafts(folder)
        write_json(folder / ORIGIN, origin)
        for name, start in tqdm(starts.items(), "Importing", unit="shard", delay=3):
            if not (folder / name).exists() and not (folder / f".{name}").exists():
                with stops_deferred():
                    imported += _write_shard(
                        texts.rows(start, start + ROWS_PER_SHARD), texts.schema, folder / f".{name}"
                    )
        write_dataset_state(folder, list(starts), f"Token ids for {texts.task}")
        for name in starts:
            if not (folder / name).exists():
                (folder / f".{name}").rename(folder / name)
    return {"table": str(folder), "task": texts.task, "rows": len(texts.ids), "imported": imported}


def _write_shard(rows: Iterator[dict[str, Any]], schema: pa.Schema, path: Path) -> int:
    count = 0
    with replacing(path, binary=True) as file, pa.ipc.new_stream(file, schema) as stream:
        while batch := list(islice(rows, ROWS_PER_VISIT)):
            stream.write_batch(pa.RecordBatch.from_pylist(batch, schema))
            count += len(batch)
    return count
