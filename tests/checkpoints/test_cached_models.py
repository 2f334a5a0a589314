"""What is asked of the Hub, and what happens when it has moved on or does not answer."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from loopback_hub import serving_this_process, sha
from PIL import Image
from support import ROOT, hub_model, random_regions, shared
from synthetic_backbones import SAVERS
from torch.testing import assert_close
from transformers import AutoModelForVisualQuestionAnswering, AutoProcessor, pipeline

import modeling_uniter as mu
from modeling_uniter.processing import aligned, model_names
from modeling_uniter.processing.model_names import COMMITS, model_folder

PHOTO = Image.linear_gradient("L")
OPENERS = {
    "load_model": lambda name: mu.load_model(name)[0],
    "Auto": AutoModelForVisualQuestionAnswering.from_pretrained,
    "pipeline": lambda name: pipeline("vqa", model=name).model,
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats/v1", tmp_path / "project"))
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail("It waited to ask again."))
    with serving_this_process(tmp_path) as hub:
        yield hub


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def asked(hub):
    """huggingface_hub also asks, once in a process, for a list that goes into its user agent."""
    paths, hub.requests = [path for path in hub.requests if "agent" not in path], []
    return paths


@pytest.mark.parametrize("route", OPENERS)
def test_a_users_checkpoint_is_fresh_while_the_hub_answers_and_cached_when_not(hub, route):
    for source in ("vqa", "adapter"):
        mu.push_to_hub(source, "me/vqa")
        expected = mu.load_model(source)[0].state_dict()
        assert_close(OPENERS[route]("me/vqa").state_dict(), expected)
    for hub.outage in ("unavailable", "cut off"):
        asked(hub)
        assert_close(OPENERS[route]("me/vqa").state_dict(), expected)
        assert len(asked(hub)) <= 2
        assert mu.UniterProcessor.from_pretrained("me/vqa").extractor["name"] == "pixels" and len(asked(hub)) <= 2


def test_a_users_store_is_fresh_while_the_hub_answers_and_cached_when_not(hub):
    for count in (1, 2):
        mu.save_regions({f"{count}.jpg": random_regions(seed=count)}, "own")
        mu.push_to_hub("own", "me/store")
        assert len(mu.RegionStore("me/store")) == count
    hub.outage, hub.requests = "unavailable", []
    assert len(mu.RegionStore("me/store")) == 2 and len(asked(hub)) == 1


def test_a_hub_that_stays_silent_is_waited_for_once(hub, monkeypatch):
    monkeypatch.setattr(model_names, "_silent_until", {})
    hub.repos["models/me/vqa"] = files_of("vqa")
    expected = mu.predict("me/vqa", "questions.jsonl", regions="store")
    monkeypatch.setattr(model_names, "ANSWER_SECONDS", 0.05)
    hub.outage, hub.requests = "silent", []
    assert mu.predict("me/vqa", "questions.jsonl", regions="store") == expected and len(asked(hub)) == 1


def test_what_is_not_cached_is_refused_after_one_request(hub):
    hub.outage = "cut off"
    with pytest.raises(FileNotFoundError, match="No such folder: runs/vqq"):
        mu.load_model("runs/vqq")
    assert len(asked(hub)) == 1


def test_a_pinned_model_outlasts_its_publishers_commits(hub, tmp_path, monkeypatch):
    (tmp_path / "vit").mkdir()
    first = hub.branches["models/them/vit", "earlier"] = files_of(SAVERS["fine-tuned vit"](tmp_path / "vit"))
    hub.repos["models/them/vit"] = first | {"model.safetensors": b"changed"}
    monkeypatch.setitem(COMMITS, "them/vit", sha(first))
    before = mu.load_extractor("grid", backbone="them/vit", backbone_size=32)(PHOTO)
    asked(hub)
    after = mu.load_extractor(**before.extractor)(PHOTO)
    assert_close(after.features, before.features)
    assert after.extractor["backbone_revision"] == sha(first) and not hub.requests


def test_one_form_of_the_weights_is_fetched_and_a_missing_file_again(hub):
    unused = dict.fromkeys(("pytorch_model.bin", "tf_model.h5", "model.onnx", "onnx/config.json"), b"")
    hub.repos["models/them/bert"] = files = files_of("bert") | unused
    assert "model.safetensors" not in files_of(model_folder("them/bert", sha(files)))
    for _ in range(2):
        folder = model_folder("them/bert", sha(files), weights=True)
        assert files_of(folder) == files_of("bert")
        (folder / "model.safetensors").unlink()


def test_no_command_on_the_starter_asks_once_its_models_are_cached(tmp_path, uniter, monkeypatch):
    photo, cache = shared("reference/bottom-up/photo.png"), constants.HF_HUB_CACHE
    for name in list(COMMITS)[:3]:
        model_folder(hub_model(name), needs=(*model_names.TOKENIZER, model_names.PREPROCESSOR), weights=True)
    for loaded in (aligned.shared_detector, aligned.image_tower, aligned.text_tower):
        loaded.cache_clear()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr("huggingface_hub.utils._detect_agent._registry", None, raising=False)
    Path("rows.csv").write_text("image,text,answers\nphoto.png,what is it,a cup\n")
    with serving_this_process(tmp_path) as hub, monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_CACHE", cache)
        uniter("extract", photo, "--output-dir", "store")
        uniter("index", "--images", photo, "--output-dir", "index")
        assert uniter("search", "index", "--text", "a cup")[0]["image"] == "photo.png"
        uniter("train", "vqa", "--train", "rows.csv", "--regions", "store", "--max-steps", 1, "--output-dir", "run")
        uniter("predict", "run", "--image", photo, "--text", "what is it")
        assert pipeline("vqa", model=mu.starter("vqa"))(photo, "what is it")
        settings = AutoProcessor.from_pretrained(mu.starter()).get_extractor().settings
    assert not hub.requests
    card = Path(mu.starter(), "README.md").read_text("utf-8")
    assert settings["backbone_revision"] in card and settings["detector_revision"] in card
