"""Time to the first update, and private memory, of pre-training on a synthetic table and store. It needs Linux."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from transformers import AutoTokenizer

from modeling_uniter import Regions, save_regions
from modeling_uniter.checkpoints.starter import TEXT_MODEL
from modeling_uniter.data.extraction import BATCH_ROWS, DESCRIPTION, dataset_files
from modeling_uniter.data.shards import ShardedFolder
from modeling_uniter.data.store import MANIFEST, SCHEMA, read_manifest

PHOTOS_PER_PAIR, WORDS = 0.4, 11
BATCHES_PER_SHARD = 16


def key_of(photo: int) -> str:
    return f"images/{photo:012d}.jpg"


def write_store(folder: Path, photos: int) -> None:
    """One batch of tiny photos, written as usual and then repeated as other photos."""
    torch.manual_seed(0)
    counts = torch.randint(2, 6, [BATCH_ROWS]).tolist()
    tiny = (
        Regions(torch.randn(n, 8), torch.tensor([[0, 0, 9, 9]] * n), (9, 9), torch.full((n, 4), 0.25)) for n in counts
    )
    (first,) = save_regions(((key_of(place), regions) for place, regions in enumerate(tiny)), folder).shards
    (template,), checksums = first.table.to_batches(), {}

    def batch(start: int) -> pa.RecordBatch:
        numbers = range(start, min(start + BATCH_ROWS, photos))
        cells = {"key": list(map(key_of, numbers)), "fingerprint": [f"{number:064x}" for number in numbers]}
        return pa.record_batch([cells.get(name, template[name][: len(numbers)]) for name in SCHEMA.names], SCHEMA)

    starts = range(0, photos, BATCH_ROWS)
    with ShardedFolder(folder, "store", MANIFEST) as store:
        for place in range(0, len(starts), BATCHES_PER_SHARD):
            shard = store.write("regions", SCHEMA, map(batch, starts[place : place + BATCHES_PER_SHARD]))
            checksums[shard.path.name] = shard.checksum
        manifest = read_manifest(folder) | {"checksums": checksums}
        store.commit({MANIFEST: manifest} | dataset_files(checksums, DESCRIPTION), checksums)


def write_table(path: Path, pairs: int, photos: int) -> None:
    vocabulary = AutoTokenizer.from_pretrained(TEXT_MODEL).convert_ids_to_tokens(range(2000, 7000))
    words, rng = np.array([word for word in vocabulary if word.isalpha()], object), np.random.default_rng(0)
    with path.open("w", encoding="utf-8") as stream:
        for start in range(0, pairs, 100_000):
            texts = map(" ".join, rng.choice(words, (min(100_000, pairs - start), WORDS)).tolist())
            for row, text in enumerate(texts, start):
                stream.write(json.dumps({"image": key_of(row * 7919 % photos), "text": text}) + "\n")


def first_update(command: list[str], log: Path) -> str:
    """Mapped files are left out of private memory, since the system can drop them."""
    start, peak = time.monotonic(), 0
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
        while "grad_norm" not in log.read_text():
            if process.poll() is not None:
                sys.exit(log.read_text()[-2000:])
            status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
            peak = max(peak, 1024 * int(status.get("RssAnon", "0").split()[0]))
            time.sleep(0.02)
        seconds = time.monotonic() - start
        process.terminate()
    return f"{seconds:.0f} s, {peak / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `uniter train`.")
    parser.add_argument("folder", type=Path, help="for the data, which a later run uses again")
    parser.add_argument("--pairs", type=int, nargs="+", default=[1_000_000, 10_000_000])
    options, others = parser.parse_known_args()
    print("| Pairs | Photos | First start | Later start | Resuming |\n|---|---|---|---|---|")
    for pairs in options.pairs:
        folder, photos = options.folder / str(pairs), round(pairs * PHOTOS_PER_PAIR)
        if not (folder / "pairs.jsonl").exists():
            write_store(folder / "store", photos)
            write_table(folder / "pairs.jsonl", pairs, photos)
        command = [sys.executable, "-m", "uniter_command", "train", "pretrain", "--recipe", "base"]
        command += ["--train", f"{folder}/pairs.jsonl", "--regions", f"{folder}/store", "--output-dir", f"{folder}/run"]
        command += ["--batch-tokens", "512", "--logging-steps", "1", *others]
        figures = []
        for afresh in (True, True, False):
            if afresh:
                shutil.rmtree(folder / "run", ignore_errors=True)
            figures.append(first_update(command, folder / "log"))
        print(f"| {pairs:,} | {photos:,} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
