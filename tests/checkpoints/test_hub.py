"""Publishing, against a Hub on the loopback address. One process publishes everything, and others load it."""

import json
import os
import re
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from huggingface_hub import ModelCard
from loopback_hub import LoopbackHub
from support import run_python
from torch.testing import assert_close

import modeling_uniter as mu
from modeling_uniter.original.conversion import CASED_TOKENIZER

QUESTION = "what colour is the circle"
PUBLISH = """
import json, os, sys
from pathlib import Path
import datasets, torch, modeling_uniter as mu, uniter_command
from transformers import pipeline
table, store, photos, base, question = sys.argv[1:]
photo, seen = f"{photos}/00001.png", {}

def command(*words):
    assert uniter_command.main(list(map(str, words))) == 0

def train(folder, *flags, model=base, regions=("--regions", store)):
    data = ("--train", table, "--train-split", "train", "--validation-split", "validation", *regions)
    command("train", "vqa", "--model", model, *data, "--max-steps", 4, "--output-dir", folder, *flags)

def refusal(work):
    try:
        work()
    except (OSError, ValueError) as error:
        return str(error)

train("vqa", "--push-to-hub", "--hub-model-id", "me/vqa", "--save-steps", 2, regions=("--images", photos))
train("unpushed", "--save-steps", 2)
Path("unpushed/secret.py").write_text("KEY = 1")
command("push", "unpushed", "plain", "--license", "mit")
train("hub-based", "--lora", model="me/vqa")
train("local-based", "--lora", model="vqa")
for name in ("hub-based", "local-based"):
    command("push", name, f"me/{name}")
    command("push", name, "me/replaced")
command("push", store, "me/store", "--private")
torch.save(mu.load_model(base)[0].state_dict(), "uniter-base.pt")
command("push", "uniter-base.pt", "me/converted")

model, processor = mu.start_model(mu.load_examples("vqa", table, store), "vqa")
mu.add_lora(model).push_to_hub("me/by-method")
processor.push_to_hub("me/by-method")

for name in ("me/vqa", "me/hub-based", "me/local-based", "hub-based", "local-based", "vqa"):
    seen[name] = pipeline("visual-question-answering", model=name)(image=photo, question=question)
seen["scores"] = [mu.evaluate_model("me/vqa", table, regions=regions) for regions in (store, "me/store")]
seen["rows"] = len(datasets.load_dataset("me/store", split="train"))
seen["public"] = refusal(lambda: mu.push_to_hub("vqa", "me/plain", private=True))
seen["token"] = refusal(lambda: mu.push_to_hub("vqa", "me/other", token="hf_wrong"))
seen["no store"] = refusal(lambda: mu.RegionStore("me/vqa"))
seen["text model"] = refusal(lambda: mu.push_to_hub(Path(store).with_name("bert"), "me/other"))
Path("seen.json").write_text(json.dumps(seen))
"""
WITHOUT_THE_PACKAGE = """
import json, re, sys
for name in ("modeling_uniter", "peft", "datasets"):
    sys.modules[name] = None
from huggingface_hub import ModelCard
from transformers import AutoModel, AutoProcessor
seen = {}
for repo in ("me/vqa", "me/local-based"):
    exec(re.search("```python(.*?)```", ModelCard.load(repo).text, re.S)[1], names := {})
    inputs = AutoProcessor.from_pretrained(repo, trust_remote_code=True)(images=sys.argv[1], text=sys.argv[2])
    pooled = AutoModel.from_pretrained(repo, trust_remote_code=True)(**inputs).pooler_output
    seen[repo] = [names["logits"].tolist(), pooled.tolist()]
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def published(scenes, pretrained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    with LoopbackHub() as hub:
        hub.repos[f"models/{CASED_TOKENIZER}"] = {path.name: path.read_bytes() for path in scenes.bert.glob("*.json")}
        arguments = (scenes.table("vqa"), scenes.store, scenes.photos, pretrained, QUESTION)
        run_python("-c", PUBLISH, *arguments, env=os.environ | hub.environment(folder / "home"), cwd=folder)
        yield SimpleNamespace(hub=hub, folder=folder, seen=json.loads((folder / "seen.json").read_text()))
        hub.shutdown()


def card_of(published, repo):
    return ModelCard(published.hub.repos[repo]["README.md"].decode())


def test_others_get_the_same_outputs_without_the_package(published, scenes, tmp_path):
    photo, environment = scenes.photos / "00001.png", os.environ | published.hub.environment(tmp_path)
    printed = run_python("-c", WITHOUT_THE_PACKAGE, photo, QUESTION, env=environment, cwd=tmp_path)
    for repo, (logits, pooled) in json.loads(printed.splitlines()[-1]).items():
        folder = published.folder / repo.removeprefix("me/")
        exec(re.search("```python(.*?)```", (folder / "README.md").read_text("utf-8"), re.S)[1], names := {})
        model, processor = mu.load_model(folder)
        assert_close(torch.tensor(logits), names["logits"])
        assert_close(torch.tensor(pooled), model.uniter(**processor(images=photo, text=QUESTION)).pooler_output)


def test_pipelines_take_repositories(published):
    for name in ("vqa", "hub-based", "local-based"):
        assert published.seen[f"me/{name}"] == published.seen[name]


def test_nothing_private_goes_up(published):
    assert (published.folder / "vqa" / "regions").is_dir()
    for repo, files in published.hub.repos.items():
        assert not [name for name in files if re.search(r"/|\.bin|secret|results|trainer_state", name)], repo
        assert not [name for name in files if str(published.folder.parent).encode() in files[name]], repo


def test_the_trainer_pushes_along_the_way_and_ends_with_the_results(published):
    messages = [message for repo, message in published.hub.commits if repo == "models/me/vqa"]
    assert messages[0] == "Training in progress, step 2" and messages[-1] == "End of training"
    (result, *_) = card_of(published, "models/me/vqa").data.eval_results
    measured = json.loads((published.folder / "vqa" / "results.json").read_text())["accuracy"]
    assert (result.metric_type, result.metric_value) == ("accuracy", round(measured, 4))
    files = published.hub.repos["models/me/vqa"]
    assert (
        "curves.png" in files
        and files["model.safetensors"] == published.hub.repos["models/me/plain"]["model.safetensors"]
    )
    assert card_of(published, "models/me/plain").data.license == "mit"


def test_an_adapter_is_merged_only_where_its_base_is_local(published):
    def weights(name):
        return [file for file in published.hub.repos[f"models/me/{name}"] if file.endswith("safetensors")]

    assert weights("hub-based") == ["adapter_model.safetensors"]
    assert weights("local-based") == weights("replaced") == weights("by-method") == ["model.safetensors"]
    assert "adapter_config.json" not in published.hub.repos["models/me/replaced"]
    assert card_of(published, "models/me/hub-based").data.base_model == "me/vqa"


def test_an_original_file_is_converted_and_credited(published):
    card = card_of(published, "models/me/converted")
    assert "Yen-Chun Chen" in card.text and '"me/converted"' in card.text and "`uniter-base.pt`" in card.text
    assert card.data.eval_results is None and "no measured results" in card.text
    original = torch.load(published.folder / "uniter-base.pt", weights_only=True)
    weights = safetensors.torch.load(published.hub.repos["models/me/converted"]["model.safetensors"])
    assert_close(weights, {name: original[name] for name in weights})


def test_a_store_goes_up_and_comes_back(published, scenes):
    assert published.seen["scores"][0] == published.seen["scores"][1]
    assert published.seen["rows"] == len(mu.RegionStore(scenes.store)) and "datasets/me/store" in published.hub.private


def test_refusals_name_the_remedy(published):
    for case, words in {
        "public": "exists and is public",
        "token": "hf auth login",
        "no store": "not a region store",
        "text model": "not a UNITER checkpoint",
    }.items():
        assert words in published.seen[case]
    assert "models/me/other" not in published.hub.repos
