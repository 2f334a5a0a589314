import os
import random
import signal
import time
from functools import partial

import pytest
import torch
from child_processes import Command, limit_file_size
from support import read_json

import modeling_uniter as mu
from modeling_uniter.data import extraction
from modeling_uniter.search import index_files, indexing

KILLS = int(os.environ.get("UNITER_TEST_KILLS", 2))


def small_shards():
    extraction.BATCH_ROWS, extraction.SHARD_BYTES = 8, 80_000
    indexing.SHARD_ROWS = index_files.SHARD_ROWS = 32


def stored(folder):
    return len(mu.RegionStore(folder)) if (folder / "manifest.json").exists() else 0


def assert_same_store(found, wanted):
    found, wanted = mu.RegionStore(found), mu.RegionStore(wanted)
    assert sorted(found) == sorted(wanted) and all(torch.equal(found[k].features, wanted[k].features) for k in wanted)


@pytest.mark.parametrize(("seed", "number"), [*((seed, signal.SIGKILL) for seed in range(KILLS)), (0, signal.SIGTERM)])
def test_extraction_loses_at_most_the_shard_in_progress(scenes, uniter, tmp_path, seed, number):
    folder, rng = tmp_path / "store", random.Random(seed)
    arguments = ["extract", scenes.photos, "--output-dir", folder, "--extractor", "pixels", "--cells", 2]
    command, shards = Command(arguments, tmp_path / "log", prepare=small_shards), rng.randint(1, 9)
    command.wait_until(lambda: len(list(folder.glob("*.arrow"))) >= shards)
    time.sleep(rng.uniform(0, 0.02))
    command.signal(number)
    command.end()
    kept, finished = stored(folder), len(list(folder.glob("*.arrow")))
    assert kept >= min(32 * (finished - 1) + (number == signal.SIGTERM), 400)
    assert uniter(*arguments)["unchanged"] == kept
    assert_same_store(folder, scenes.store)
    assert len(list(folder.glob("*.arrow"))) == len(read_json(folder / "state.json")["_data_files"])


def test_a_full_disk_leaves_a_store_whole(scenes, uniter, tmp_path):
    arguments = ["extract", scenes.photos, "--output-dir", tmp_path / "store", "--extractor", "pixels", "--cells", 2]
    before = uniter(*arguments, "--shard", "1/10")["photos"]
    command = Command(arguments, tmp_path / "log", prepare=partial(limit_file_size, 100_000))
    assert command.end() == 1 and "disk is full" in command.output("err")
    assert stored(tmp_path / "store") == before == uniter(*arguments)["unchanged"]


def test_a_killed_index_goes_on(scenes, searchable, uniter, tmp_path):
    arguments = ["index", searchable, "--regions", scenes.store, "--data", scenes.table("pretrain"), "--output-dir"]
    command = Command([*arguments, tmp_path / "broken"], tmp_path / "log", prepare=small_shards)
    command.wait_until(lambda: len(list(tmp_path.glob("broken/photos-*"))) > 3)
    command.signal(signal.SIGKILL)
    command.end()
    hits = []
    for name in ("broken", "whole"):
        assert uniter(*arguments, tmp_path / name)["texts"] == 400
        hits.append([hit["image"] for hit in uniter("search", tmp_path / name, "--text", "a red circle")])
    assert hits[0] == hits[1]
