"""A search of a stored index of the starter, through its graphs and without PyTorch."""

import json
import shutil

import pytest
from safetensors.torch import save_file
from support import ROOT, hub_model, run_python

import modeling_uniter as mu
from modeling_uniter.checkpoints.starter import SHARED_SPACE, TEXT_MODEL
from modeling_uniter.search import index_model
from modeling_uniter.search.index_files import Reader, read_manifest
from modeling_uniter.tasks import ranking, ranking_steps

QUERIES = ["one person", "a red flower in a garden", "a tower by a lake, no people", "a person above a tie"]
WITHOUT_TORCH = """
import sys, uniter_command
uniter_command.main(sys.argv[1:])
assert not {"torch", "transformers"} & sys.modules.keys()
"""


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    list(map(hub_model, (SHARED_SPACE["backbone"], TEXT_MODEL)))
    index = mu.SearchIndex(shutil.copytree(ROOT / "tests/formats/v3/starter-index", tmp_path_factory.mktemp("a") / "b"))
    index.search("a photo")  # makes the graphs
    return index


def test_the_command_gives_the_hits_of_pytorch_without_it(index, tmp_path, monkeypatch):
    (tmp_path / "queries.txt").write_text("\n".join(QUERIES))
    found = json.loads(run_python("-c", WITHOUT_TORCH, "search", index.path, "--queries", tmp_path / "queries.txt"))
    monkeypatch.setattr(ranking_steps, "runs_graphs", lambda device: False)
    on_torch = mu.SearchIndex(index.path, mu.load_model("starter", "retrieval")).search_many(QUERIES)
    for hits, query in zip(on_torch, found, strict=True):
        close = [hit | {name: pytest.approx(hit[name], abs=2e-3) for name in ("score", "match")} for hit in hits]
        assert query["hits"] == close and len(hits) == 3


def test_the_stored_things_choose_the_pool(index, monkeypatch):
    monkeypatch.setattr(ranking, "ALL_UP_TO", 0)
    monkeypatch.setattr(ranking, "POOL", 1)
    assert index.search("one person")[0]["image"] == "grace_hopper.jpg" != index.search("no people")[0]["image"]


def test_other_weights_get_other_graphs(index, tmp_path):
    def note():
        return Reader.note_of(index.path, read_manifest(index.path), tmp_path, index.store.extractor)

    network = index_model.IndexModel("starter").network.requires_grad_(False)
    save_file(network.truth.state_dict(), tmp_path / "model.safetensors")
    before = ranking_steps.steps_of(network)[1], note()
    network.truth.changes += 0.01
    save_file(network.truth.state_dict(), tmp_path / "model.safetensors")
    assert ranking_steps.steps_of(network)[1] != before[0] and note() != before[1]
