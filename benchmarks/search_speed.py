"""A warm query of the starter over 1,000 and a million synthetic entries, and what the large index's codes lose.

    python -m benchmarks.search_speed STORE CAPTIONS

The indexes are kept in --work-dir, which needs 26 GB.
"""

import argparse
import json
import multiprocessing
import random
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from modeling_uniter import RegionStore, SearchIndex

from .speed.synthetic_index import synthetic_index

FEW, WARM_UP = 1000, 3


def milliseconds(path: Path, texts: list[str]) -> dict[str, float]:
    """Each text is new, so it goes through the text tower."""
    index, times = SearchIndex(path), []
    for text in texts:
        started = time.perf_counter()
        index.search(text)
        times.append(1000 * (time.perf_counter() - started))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {"milliseconds": statistics.median(times[WARM_UP:]), "peak_gib": peak}


def recall(path: Path, texts: list[str]) -> float:
    """A filter that every row passes makes the search exact."""
    index, shares = SearchIndex(path), []
    for text in texts:
        query, shelf = index.model.text_vector(text), index._photos
        ways = (index._nearest[shelf].best(query, 10, allowed) for allowed in (None, np.ones(len(shelf), bool)))
        coded, exact = ({row.entry["image"] for row in found} for found in ways)
        shares.append(100 * len(coded & exact) / len(exact))
    return statistics.mean(shares)


def main(store: Path, captions: Path, entries: int, queries: int, work_dir: Path) -> object:
    rows = map(json.loads, captions.read_text(encoding="utf-8").splitlines())
    texts = random.Random(0).sample([row["text"] for row in rows], queries + WARM_UP)
    # A process for each step, so that each has its own peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        paths = {n: pool.submit(synthetic_index, RegionStore(store), n, work_dir / str(n)) for n in (FEW, entries)}
        figures = {count: pool.submit(milliseconds, path.result(), texts).result() for count, path in paths.items()}
        return figures | {"recall": pool.submit(recall, paths[entries].result(), texts).result()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store", type=Path)
    parser.add_argument("captions", type=Path)
    parser.add_argument("--entries", type=int, default=1_000_000)
    parser.add_argument("--queries", type=int, default=50)
    parser.add_argument("--work-dir", type=Path, default=Path("search_speed"))
    print(json.dumps(main(**vars(parser.parse_args())), indent=2))
