"""Checkpoints, adapters, exports and runs as version 0.2.0 stored them, in a folder that has since moved.

These files are never made again. Their copies of the model's code are left out.
"""

import shutil

import pytest
from huggingface_hub import constants
from safetensors.torch import load_file
from support import ROOT, hub_model, read_json
from torch.testing import assert_close
from transformers import AutoModelForVisualQuestionAnswering, AutoProcessor

import modeling_uniter as mu

FORMATS = ROOT / "tests/formats"
STORED = read_json(FORMATS / "v2/project/expected.json")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMATS / "v2/project", tmp_path / "project"))
    for folder in ("bert", "store"):
        shutil.copytree(FORMATS / "v1" / folder, folder)
    shutil.copy(FORMATS / "v1/questions.jsonl", ".")


@pytest.fixture(scope="module")
def empty_cache(tmp_path_factory):
    """No starter has been assembled in it, and the cache that the adapters name is gone."""
    hub_model("sentence-transformers/all-MiniLM-L6-v2")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path_factory.mktemp("empty")))
        yield


def require_logits(name, tolerance=1e-4):
    call = STORED["calls"].get(name, STORED["calls"]["vqa"])
    records = mu.predict(name, call["train"], regions=call["regions"], logits=True)[:6]
    for record, expected in zip(records, STORED["logits"][name], strict=True):
        assert record["logits"] == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("name", ["vqa", "adapter", "export"])
def test_a_model_answers_as_it_did(name):
    require_logits(name)


@pytest.mark.parametrize("name", ["vqa", "adapter"])
def test_the_auto_classes_open_it(name):
    row = next(iter(mu.load_examples("vqa", "questions.jsonl", "store")))
    inputs = AutoProcessor.from_pretrained(name)(text=row["text"], regions=mu.RegionStore("store")[row["image"]])
    model = AutoModelForVisualQuestionAnswering.from_pretrained(name)
    named = dict(zip(model.config.labels, model(**inputs).logits[0].tolist(), strict=True))
    assert named == pytest.approx(STORED["logits"][name][0], abs=1e-4)


@pytest.mark.parametrize("name", ["vqa", "adapter"])
def test_a_finished_run_is_recognised(name):
    assert mu.train_model(output_dir=name, **STORED["calls"][name]) == read_json(f"{name}/results.json")
    require_logits(name)


@pytest.mark.parametrize("name", ["unfinished", "unfinished-adapter"])
def test_an_unfinished_run_ends_as_it_would_have(name):
    result = mu.train_model(output_dir=name, **STORED["calls"][name])
    assert result["train_loss"] == pytest.approx(STORED["results"][name]["train_loss"], abs=1e-4)
    require_logits(name, 1e-3)


@pytest.mark.parametrize("task", ["classification", "referring", "vqa"])
def test_an_adapter_finds_the_starter_that_it_was_trained_on(task, empty_cache):
    """There is one on each of the first three starters. That for VQA is PEFT's own, and has no config."""
    inputs = load_file(f"starter-{task}.safetensors")
    expected = inputs.pop("logits")
    assert_close(mu.load_model(f"starter-{task}")[0](**inputs).logits, expected, atol=2e-3, rtol=1e-4)


def test_runs_that_took_the_starter_by_default_go_on(empty_cache):
    hub_model("google/siglip2-base-patch16-224")
    for name in ("starter-classification", "starter-unfinished"):
        result = mu.train_model(output_dir=name, **STORED["calls"][name])
        assert result["train_loss"] == pytest.approx(STORED["results"][name]["train_loss"], abs=0.01)
        require_logits(name, 0.05)
