"""What each version of each format wrote. These files are never made again: a new version adds a folder."""

import json
import shutil
from pathlib import Path

import datasets
import pytest
from safetensors.torch import load_file
from support import ROOT, read_json
from torch.testing import assert_close

import modeling_uniter as mu
from modeling_uniter.tasks.registry import TASKS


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


def test_a_run_of_format_2_resumes_and_ends_as_it_would_have(answered, caplog):
    shutil.copytree(ROOT / "tests/formats/v3/run", ".", dirs_exist_ok=True)
    with caplog.at_level("INFO", "modeling_uniter"):
        mu.train_model(output_dir="stopped", **answered["calls"]["unfinished"])
    assert "checkpoint-4" in caplog.text
    require_predictions("stopped", read_json("expected_run.json"))


def test_a_finished_run_is_recognised(answered):
    assert mu.train_model(output_dir="vqa", **answered["calls"]["vqa"]) == read_json("vqa/results.json")
    require_predictions("vqa", answered)


def test_a_vqa_model_keeps_its_extra_heads_for_more_questions_and_no_other_task(stored):
    questions = mu.load_examples("vqa", "questions.jsonl", "store")
    heads = mu.load_model("vqa")[0].config.additions.keys()
    assert mu.start_model(questions, "vqa")[0].config.additions.keys() == heads >= {"shortcut", "matcher"}
    verdicts = mu.load_examples("entailment", [{"image": questions[0]["image"], "text": "a", "label": 1}], "store")
    assert mu.start_model(verdicts, "vqa")[0].config.additions == {}


@pytest.mark.parametrize("kind", ["v2/aligned", "v3/grounded"])
@pytest.mark.parametrize("task", ["retrieval", "referring", "vqa", "classification"])
def test_a_descendant_of_a_starter_gives_the_logits_that_it_gave(kind, task):
    folder = ROOT / "tests/formats" / f"{kind}-{task}"
    inputs = load_file(folder / "case.safetensors")
    expected = inputs.pop("logits")
    assert_close(TASKS[task].model_class.from_pretrained(folder)(**inputs).logits, expected, atol=1e-3, rtol=1e-4)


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


def test_an_index_with_codes_opens(stored):
    coded = mu.SearchIndex(shutil.copytree(ROOT / "tests/formats/v2/coded-index", "coded"), "model")
    hits = coded.search("a red circle")
    assert len(hits) == 10 and hits == coded.search("a red circle", top_k=100)[:10]


@pytest.fixture(params=["v2", "v3"])
def album(stored, request):
    """Three photos of May to July with their store, an index with rows, and an index of that store."""
    shutil.rmtree("store"), shutil.rmtree("index")
    shutil.copytree(ROOT / "tests/formats" / request.param / "album", ".", dirs_exist_ok=True)
    return read_json("expected.json")


def test_an_album_opens_unchanged(album):
    def files():
        return {path: path.stat().st_mtime_ns for path in Path().rglob("*")}

    before = files()
    for name in ("index", "index-of-store"):
        hits = mu.SearchIndex(name).search("a red circle")
        assert {hit["image"]: hit["score"] for hit in hits} == pytest.approx(album, abs=2e-3)
        assert all(Path(hit["path"]).samefile(f"photos/{hit['image']}") for hit in hits)
    assert [hit["image"] for hit in mu.SearchIndex("index").search(where=["place=Bern", "width=64"])] == ["1.png"]
    assert list(mu.RegionStore("store")) == ["0.png", "1.png", "2.png"] and files() == before


def test_an_albums_rows_follow_files_that_were_renumbered_before_its_first_update(album, uniter):
    for old, new in (("0", "x"), ("1", "0"), ("x", "1")):
        Path(f"photos/{old}.png").rename(f"photos/{new}.png")
    index = mu.build_index(None, "index", images="photos")
    assert (index.report["extracted"], index.num_texts) == (0, 2)
    for where, key in (("place=Bern", "0.png"), ("place=Rome", "1.png"), ("taken=2024-07", "2.png")):
        assert [hit["image"] for hit in index.search(where=where)] == [key]
    assert uniter("extract", "photos", "--output-dir", "store")["extracted"] == 0
    assert sorted(datasets.load_from_disk("store")["taken"]) == [f"2024-0{n}-01T10:00:00" for n in (5, 6, 7)]
    assert not list(Path().glob("store/photo_sources.json"))
    Path("photos/2.png").unlink()
    assert mu.build_index(None, "index-of-store", images="photos").num_photos == 2


def test_a_store_without_photos_opens():
    store = mu.RegionStore(ROOT / "tests/formats/v3/without-photos")
    assert store.without_photos and (store["1"].objects, store["1"].boxes.tolist()) == (["cat"], [[0, 0, 9, 9]])
