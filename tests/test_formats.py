"""What version 1 of each format wrote. These files are never made again: a new version adds a folder."""

import json
import shutil

import datasets
import pytest
from support import ROOT, read_json

import modeling_uniter as mu


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "formats" / "v1", tmp_path / "v1"))
    return read_json("expected.json")


@pytest.fixture
def answered(stored):
    """The VQA models' training calls and predictions. They were made in a folder called /project."""
    return read_json("expected_vqa.json")


def require_predictions(model, answered):
    records = mu.predict(model, "questions.jsonl", regions="store")
    answers, scores = zip(*answered["predictions"][model], strict=True)
    assert tuple(record["answer"] for record in records) == answers
    assert [record["score"] for record in records] == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("model", ["vqa", "adapter", "export"])
def test_a_vqa_model_answers_as_it_did(answered, model):
    require_predictions(model, answered)


def test_an_unfinished_run_ends_as_it_would_have(answered):
    result = mu.train_model(output_dir="unfinished", **answered["calls"]["unfinished"])
    assert result["accuracy"] == answered["unfinished_accuracy"]
    require_predictions("unfinished", answered)


def test_a_finished_run_is_recognised(answered):
    assert mu.train_model(output_dir="vqa", **answered["calls"]["vqa"]) == read_json("vqa/results.json")
    require_predictions("vqa", answered)


def test_a_store_opens_whole(stored):
    store = mu.RegionStore("store")
    assert {key: float(photo.features.float().sum()) for key, photo in store.items()} == pytest.approx(stored["sums"])
    assert store.extractor["name"] == "pixels" and len(datasets.load_from_disk("store")) == len(store)


def test_a_checkpoint_predicts_as_it_did(stored):
    scores = [row["score"] for row in mu.predict("model", "pairs.jsonl", regions="store", task="retrieval")]
    assert scores == pytest.approx(stored["scores"], abs=1e-4)


def test_an_index_finds_what_it_found_and_takes_more(stored, uniter):
    hits = uniter("search", "index", "--text", "a red circle")
    assert {hit["image"]: hit["score"] for hit in hits} == pytest.approx(stored["hits"], abs=2e-3)
    assert uniter("index", "model", "--regions", "store", "--output-dir", "index")["photos"] == len(stored["sums"])


@pytest.mark.parametrize(
    ("file", "reader"),
    [
        ("store/manifest.json", mu.RegionStore),
        ("model/config.json", mu.load_model),
        ("index/index.json", mu.SearchIndex),
    ],
)
def test_a_newer_version_is_refused_with_advice(stored, file, reader):
    content = read_json(file) | {"format_version": 99}
    with open(file, "w") as stream:
        json.dump(content, stream)
    with pytest.raises(ValueError, match=r"99.*[Uu]pgrade"):
        reader(file.partition("/")[0])
