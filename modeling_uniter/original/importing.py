"""`uniter import` as a function: the original's data in our formats, streamed and resumable."""

import base64
import tarfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from tqdm.auto import tqdm

from ..data.extraction import StoreWriter, dataset_files
from ..data.photos import image_key
from ..data.table_files import text_lines
from ..processing.bottom_up import ATTRIBUTES, CLASS_NAMES, FEATURE_SIZE, OBJECTS
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import OwnedFolder, PathLike, digest, read_json, sole_writer
from ..runtime.processes import stops_deferred
from ..tasks.vqa import read_answer_list
from .databases import (
    ROWS_PER_VISIT,
    ImageRecords,
    Selection,
    TextDatabase,
    decode_record,
    is_annotated,
    is_image_database,
    is_text_database,
    record_regions,
    region_count,
)

# Neither layout records how its regions were chosen, so no preset is stated.
TSV_FEATURES = {"name": "bottom-up"}
_LAYOUTS = (
    ("id", "width", "height", "count", "boxes", "features"),
    ("id", "height", "width", "objects", "scores", "attributes", "attribute_scores", "count", "boxes", "features"),
)

ROWS_PER_SHARD = 200_000
ORIGIN = ".origin.json"


def tsv_lines(path: Path) -> Iterator[tuple[int, str, list[str]]]:
    """Each row's number, its id as written, and its cells, still undecoded."""
    for number, line in text_lines(path):
        cells = [cell.strip(' "') for cell in line.rstrip().split("\t")]
        if any(cells) and cells[-1].lower() != "features":  # neither empty nor a header
            if not cells[0]:
                raise UserError(f"{path}, row {number} has no id. Give it one, or remove the row.")
            yield number, cells[0], cells


def tsv_regions(cells: list[str], where: str) -> Regions:
    layout = next((names for names in _LAYOUTS if len(names) == len(cells)), None)
    if layout is None:
        raise UserError(f"{where} has {len(cells)} columns, and a bottom-up row 6 or 10. It may be cut short.")
    row = dict(zip(layout, cells, strict=True))

    def array(name: str, dtype: str = "<f4") -> torch.Tensor:
        text = row[name].removeprefix("b'").removesuffix("'")  # Python 3 ports of the extractor write bytes so
        values = np.frombuffer(base64.b64decode(text, validate=True), dtype)
        return torch.from_numpy(values.reshape(int(float(row["count"])), -1).copy())

    try:
        regions = Regions(array("features"), array("boxes"), (int(float(row["width"])), int(float(row["height"]))))
        if "objects" in row:
            regions.scores = array("scores").flatten()
            regions.objects = [OBJECTS[index] for index in array("objects", "<i8").flatten()]
            regions.attributes = [ATTRIBUTES[index] for index in array("attributes", "<i8").flatten()]
    except (ValueError, IndexError, OverflowError) as error:
        raise UserError(
            f"{where} is damaged or cut short ({error}). Copy the file again, or remove the row."
        ) from error
    regions.check(where)
    regions.extractor = dict(TSV_FEATURES) if regions.features.shape[1] == FEATURE_SIZE else None
    return regions


class Entry(NamedTuple):
    key: str
    where: str
    fingerprint: str
    read: Callable[[], Regions]  # not called for photos that the store already has


def import_original(
    source: PathLike,
    output_dir: PathLike,
    *,
    answers: PathLike | Sequence[str] | None = None,
    task: str | None = None,
    conf_th: float | None = None,
    min_bb: int | None = None,
    max_bb: int | None = None,
    num_bb: int | None = None,
) -> dict[str, str | int]:
    """Write a region store or a table, and return the counts. Running it again continues where it stopped.

    Args:
        source: An image LMDB, a folder of npz files or a bottom-up TSV file, which give a store; or a text LMDB,
            which gives a table.
        output_dir: Where to write it. A store that is there takes the new and the changed photos.
        answers: For VQA's texts, the answer list or the folder of a VQA run.
        task: "vqa" or "entailment", where a text database could be either.
        conf_th, min_bb, max_bb, num_bb: The original's rule for selecting regions; by default 0.2, 10, 100 and 36.
    """
    path = Path(source)
    if is_text_database(path):
        names = None if answers is None else read_answer_list(answers)
        return _import_texts(TextDatabase(path, task, lambda: names), OwnedFolder(output_dir, "import", source), names)
    selection = Selection.from_options({"conf_th": conf_th, "min_bb": min_bb, "max_bb": max_bb, "num_bb": num_bb})
    return _import_regions(_entries(path, selection), path, output_dir)


def _entries(path: Path, selection: Selection | None) -> Iterator[Entry]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if is_image_database(path):
        records = ImageRecords(path, selection)
        for key in records.keys():  # noqa: SIM118
            yield _record_entry(key, records.where(key), records.content(key), records.selection)
    elif path.is_dir() or path.suffix.lower() == ".npz":
        for file in sorted(path.rglob("[!.]*.[nN][pP][zZ]")) if path.is_dir() else [path]:
            key = file.relative_to(path).as_posix() if path.is_dir() else file.name
            yield _record_entry(key, str(file), file.read_bytes(), selection or Selection())
    elif ".tsv" not in path.suffixes[-2:] and path.stat().st_size and tarfile.is_tarfile(path):
        raise UserError(f"{path} is a tar archive. Unpack it, and give the folder that it holds.")
    elif selection is not None:
        raise UserError(f"{path} holds regions that are already selected. Leave out the selection options.")
    else:
        for number, key, cells in tsv_lines(path):
            where = f"{path}, row {number}"
            yield Entry(key, where, _fingerprint("\t".join(cells).encode()), partial(tsv_regions, cells, where))


def _record_entry(key: str, where: str, content: bytes, selection: Selection | None) -> Entry:
    def read() -> Regions:
        record = decode_record(content, where)
        return record_regions(record, region_count(key, record, selection))

    return Entry(key, where, _fingerprint(content, selection), read)


def _fingerprint(content: bytes, selection: Selection | None = None) -> str:
    return digest(np.frombuffer(content, np.uint8), selection)


def _import_regions(entries: Iterator[Entry], source: Path, output_dir: PathLike) -> dict[str, str | int]:
    if not (leading := list(islice(entries, 2))):
        raise UserError(f"{source} holds nothing to import. Give an LMDB, npz files or a bottom-up TSV file.")
    # These tell what the features are. The wider one does, since a row that is cut short may still decode.
    sample = max((entry.read() for entry in leading), key=lambda regions: regions.features.shape[1])
    has_names = sample.extractor and sample.class_probs is not None and sample.class_probs.shape[1] == len(CLASS_NAMES)
    counts = {"imported": 0, "unchanged": 0}
    with StoreWriter(output_dir, sample.extractor, CLASS_NAMES if has_names else None) as writer:
        for entry in tqdm(chain(leading, entries), "Importing", unit="photo", mininterval=1):
            if writer.fingerprints.get(key := image_key(entry.key)) == entry.fingerprint:
                counts["unchanged"] += 1
                continue
            if (width := (regions := entry.read()).features.shape[1]) != sample.features.shape[1]:
                raise UserError(
                    f"{entry.where} is damaged or cut short: its features are {width} wide, and others "
                    f"{sample.features.shape[1]}. Copy the file again, or remove that photo."
                )
            writer.add(key, regions, entry.fingerprint, is_annotated(key))
            counts["imported"] += 1
    return {"store": str(output_dir), "photos": len(writer.fingerprints), **counts}


def _import_texts(texts: TextDatabase, output: OwnedFolder, answers: list[str] | None) -> dict[str, str | int]:
    """Shards stay hidden until all are written, so that an unfinished table cannot be mistaken for a whole one."""
    next(iter(texts))  # a missing answer list is refused before anything is written
    starts = {f"rows-{start // ROWS_PER_SHARD:05d}.arrow": start for start in range(0, len(texts.ids), ROWS_PER_SHARD)}
    listings, imported = dataset_files(starts, f"Token ids for {texts.task}"), 0
    with sole_writer(output.path):
        _begin_table(output, {"database": digest(texts.digest(), texts.task, answers, ROWS_PER_SHARD)})
        output.require_free([*starts, *listings])
        for name, start in tqdm(starts.items(), "Importing", unit="shard", delay=3):
            if not (output.owns(name) or output.owns(f".{name}")):
                with stops_deferred(), output.file(f".{name}") as path:
                    imported += _write_shard(texts, start, path)
        for name, content in listings.items():
            output.write_json(name, content)
        with output.draft() as draft:
            for name in starts:
                if (hidden := output.path / f".{name}").exists():
                    hidden.rename(draft / name)
            output.install(draft)
    return {"table": str(output.path), "task": texts.task, "rows": len(texts.ids), "imported": imported}


def _begin_table(output: OwnedFolder, origin: dict[str, str]) -> None:
    earlier = read_json(output.path / ORIGIN) if (output.path / ORIGIN).exists() else None
    if earlier == origin:
        return
    if isinstance(earlier, str):  # format 1 knew its database by the file's time, so its shards are written again
        output.claim(ORIGIN, *dataset_files([], ""), *(path.name for path in output.path.glob("*rows-?????.arrow")))
    elif any(output.path.glob("[!.]*")):
        raise UserError(f"{output.path} holds other files, or another import. Delete it, or choose an empty folder.")
    output.remove(name for name in output.recorded_files() if name != ORIGIN)
    output.write_json(ORIGIN, origin)


def _write_shard(texts: TextDatabase, start: int, path: Path) -> int:
    rows, count = texts.rows(start, start + ROWS_PER_SHARD), 0
    with path.open("wb") as file, pa.ipc.new_stream(file, texts.schema) as stream:
        while batch := list(islice(rows, ROWS_PER_VISIT)):
            stream.write_batch(pa.RecordBatch.from_pylist(batch, texts.schema))
            count += len(batch)
    return count
