"""The time of one text query: through an index beside all-pairs scoring, and over 1,000 and 100,000 entries.

    python benchmarks/search_speed.py MODEL TABLE STORE [--split val] [--queries 100]

The pool is every photo of the split, filled up to 1,000 with others of the store. The synthetic entries are those
photos' regions under noise. Their indexes are kept in --work-dir, which needs about 2 GB.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from modeling_uniter import Regions, RegionStore, SearchIndex, build_index, load_examples, load_model, save_regions
from modeling_uniter.model.shortlist import shortlist_of
from modeling_uniter.processing.regions import pad_regions

POOL, MANY, BATCH = 1000, 100_000, 50

Row = dict[str, Any]


def timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return work(*arguments, **options), time.perf_counter() - started


@torch.no_grad()
def best_of_all_pairs(model: Any, processor: Any, keys: list[str], batches: list[Row], text: str) -> str:
    words = processor(text=text)
    scores = [
        model(**{name: value.expand(len(batch["region_mask"]), -1) for name, value in words.items()}, **batch).logits
        for batch in batches
    ]
    return keys[int(torch.cat(scores).argmax())]


def reranking_index(checkpoint: str, path: Path) -> SearchIndex:
    """A model that does not re-rank is made to, with a weight too small to change the order, to show the cost."""
    model, processor = load_model(checkpoint, "retrieval")
    model.shortlist = shortlist_of(model)
    model.reranking = model.reranking._replace(weight=model.reranking.weight or 1e-9)
    return SearchIndex(path, (model, processor))


def beside_all_pairs(checkpoint: str, pool: dict[str, Regions], rows: list[Row], folder: Path) -> Row:
    """All-pairs scoring gets its regions already read, sorted by length and padded."""
    index = reranking_index(checkpoint, build_index(checkpoint, folder / "pool", regions=pool).path)
    model, processor = load_model(checkpoint, "retrieval")
    keys = sorted(pool, key=lambda key: len(pool[key]))
    batches = [pad_regions([pool[key] for key in keys[start : start + BATCH]]) for start in range(0, len(keys), BATCH)]
    ways = {
        "all_pairs": lambda text: best_of_all_pairs(model, processor, keys, batches, text),
        "index": lambda text: index.search(text)[0]["image"],
        "index_without_reranking": lambda text: index.search(text, rerank=False)[0]["image"],
    }
    runs = [{name: timed(way, row["text"]) for name, way in ways.items()} for row in rows]
    return {
        name: {
            "milliseconds": 1000 * statistics.median(run[name][1] for run in runs),
            "image_r1": 100
            * statistics.mean(run[name][0] == row["image"] for run, row in zip(runs, rows, strict=True)),
        }
        for name in ways
    }


def by_size(checkpoint: str, pool: dict[str, Regions], rows: list[Row], folder: Path) -> Row:
    photos, indexes = list(pool.values()), {}

    def synthetic(count: int) -> Iterator[tuple[str, Regions]]:
        for number in range(count):
            photo = photos[number % len(photos)]
            noise = torch.randn(photo.features.shape) * photo.features.float().std() / 2
            yield str(number), replace(photo, features=photo.features + noise)

    for count in (POOL, MANY):
        if not (path := folder / str(count)).exists():
            build_index(checkpoint, path, regions=save_regions(synthetic(count), folder / f"store-{count}"))
        indexes[count] = reranking_index(checkpoint, path)
    figures = {}
    for name, rerank in (("milliseconds", True), ("milliseconds_without_reranking", False)):
        runs = [{n: timed(index.search, row["text"], rerank=rerank)[1] for n, index in indexes.items()} for row in rows]
        figures[name] = {count: 1000 * statistics.median(run[count] for run in runs) for count in indexes}
    return figures


def main(model: str, table: str, store: str, split: str, queries: int, work_dir: Path) -> Row:
    torch.manual_seed(0)
    examples, regions, rng = load_examples("retrieval", table, store, split=split), RegionStore(store), random.Random(0)
    keys = examples.keys.to_pylist()
    keys += rng.sample(sorted(set(regions) - set(keys)), POOL - len(keys))
    pool, rows = {key: regions[key] for key in keys}, examples.rows(rng.sample(range(len(examples)), queries))
    return {"pool": beside_all_pairs(model, pool, rows, work_dir), "entries": by_size(model, pool, rows, work_dir)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "table", "store"):
        parser.add_argument(name)
    parser.add_argument("--split", default="val")
    parser.add_argument("--queries", type=int, default=100)
    parser.add_argument("--work-dir", type=Path, default=Path("search_speed"))
    print(json.dumps(main(**vars(parser.parse_args())), indent=2))
