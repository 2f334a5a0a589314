"""The benchmarks run. What they measure is not judged here."""

import math

import pytest
import torch
from support import tiny_config

from benchmarks import scale
from benchmarks.speed import encoder_rows
from benchmarks.speed.loading_rows import loading_rows
from benchmarks.speed.workload import dense_flops, draw_sizes
from modeling_uniter import RegionStore, UniterConfig

PARTS = [encoder_rows.forward_rows, encoder_rows.all_pairs_rows, encoder_rows.training_rows, loading_rows]


@pytest.mark.parametrize("part", [*PARTS, lambda setup: encoder_rows.memory_rows(setup, 200)])
def test_each_part_gives_its_rows(part, monkeypatch):
    monkeypatch.setattr("benchmarks.speed.measuring.PRODUCTS", [(8, 8, 8)])
    rows = list(part(encoder_rows.Setup(tiny_config(), torch.device("cpu"), tokens=150, rounds=2)))
    assert rows and all(0 < value < math.inf for row in rows for value in row.values)
    assert all(row.values and str(row).count("|") == 5 for row in rows)


def test_the_workload_and_its_flops():
    sizes = draw_sizes(10_000)
    assert sizes.mean(0) == pytest.approx([14, 31], abs=0.3) and (sizes[:, 1].min(), sizes[:, 1].max()) == (10, 100)
    assert dense_flops(sizes, UniterConfig()) / sizes.sum() == 2 * 12 * 12 * 768**2


def test_the_synthetic_store_opens(tmp_path, monkeypatch):
    monkeypatch.setattr(scale, "BATCH_ROWS", 3)
    scale.write_store(tmp_path, 100)
    assert list(RegionStore(tmp_path)) == list(map(scale.key_of, range(100)))
