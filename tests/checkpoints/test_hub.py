"""Publishing, against a Hub on the loopback address."""

import json
import os
import re
import shutil
from pathlib import Path

import datasets
import pytest
import safetensors.torch
import torch
from huggingface_hub import HfApi, ModelCard
from loopback_hub import card_errors, serving_this_process
from peft import LoraConfig, get_peft_model
from support import ROOT, random_regions, read_lines, run_python, write_lines
from torch.testing import assert_close
from transformers import AutoModelForVisualQuestionAnswering, pipeline

import modeling_uniter as mu
from modeling_uniter.checkpoints import publishing
from modeling_uniter.original.checkpoints import CASED_TOKENIZER
from modeling_uniter.runtime.errors import MISTAKES

QUESTION = "what colour is the circle"
WITHOUT_THE_PACKAGE = """
import json, re, sys
for name in ("modeling_uniter", "peft", "datasets"):
    sys.modules[name] = None
from huggingface_hub import ModelCard
from transformers import AutoModel, AutoProcessor
exec(re.search("```python(.*?)```", ModelCard.load("me/merged").text, re.S)[1], names := {})
inputs = AutoProcessor.from_pretrained("me/merged", trust_remote_code=True)(images=sys.argv[1], text=sys.argv[2])
pooled = AutoModel.from_pretrained("me/merged", trust_remote_code=True)(**inputs).pooler_output
print(json.dumps([names["logits"].tolist(), pooled.tolist()]))
"""


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """The tests run in a copy of the stored project, with its `vqa`, `adapter`, `export`, `model` and `store`."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats/v1", tmp_path / "project"))
    with serving_this_process(tmp_path) as hub:
        yield hub


def tune(folder, **options):
    quick = {"model": "vqa", "regions": "store", "max_steps": 2, "batch_size": 4}
    return mu.train_model("vqa", "questions.jsonl", output_dir=folder, **(quick | options))


def card_of(hub, name):
    return ModelCard(hub.repos[f"models/me/{name}"]["README.md"].decode())


def edit(hub, name, old, new):
    files = hub.repos[f"models/me/{name}"]
    assert old.encode() in files["README.md"]
    files["README.md"] = files["README.md"].replace(old.encode(), new.encode(), 1)


def answers(model, photo, **options):
    return pipeline("visual-question-answering", model=model, **options)(image=str(photo), question=QUESTION)


def test_others_get_the_same_outputs_without_the_package(hub, scenes, tmp_path):
    mu.push_to_hub("adapter", "me/merged")
    photo, environment = scenes.photos / "00001.png", os.environ | hub.environment(tmp_path / "other")
    printed = run_python("-c", WITHOUT_THE_PACKAGE, photo, QUESTION, env=environment, cwd=tmp_path)
    logits, pooled = map(torch.tensor, json.loads(printed.splitlines()[-1]))
    snippet = re.search("```python(.*?)```", Path("adapter/README.md").read_text("utf-8"), re.S)[1]
    exec(snippet.replace("/project/", ""), names := {})
    assert_close(logits, names["logits"])
    assert_close(pooled, names["model"].uniter(**names["processor"](images=photo, text=QUESTION)).pooler_output)


def test_the_trainer_pushes_along_the_way_and_ends_with_the_results(hub, uniter, tmp_path):
    rows = [row | {"split": None} for row in read_lines("questions.jsonl")]
    held_out = write_lines(Path("my questions (été).jsonl"), rows[:2])
    write_lines(Path("questions.jsonl"), rows[2:])
    result = tune("run", validation=held_out, max_steps=4, save_steps=2, push_to_hub=True, hub_model_id="me/run")
    messages = [message for _, message in hub.commits]
    assert messages[0] == "Training in progress, step 2" and messages[-1] == "End of training"
    figures = {(r.dataset_name, r.metric_type): r.metric_value for r in card_of(hub, "run").data.eval_results}
    assert figures[held_out.name, "accuracy"] == round(result["accuracy"], 4)

    tune("unpushed", validation=held_out, max_steps=4, save_steps=2)
    Path("unpushed/secret.py").write_text("KEY = 1")
    assert uniter("push", "unpushed", "plain", "--license", "Apache 2.0")["repo_id"] == "me/plain"
    assert card_of(hub, "plain").data.license == "apache-2.0"
    run, plain = hub.repos.values()
    assert "curves.png" in run and run["model.safetensors"] == plain["model.safetensors"]
    for name, content in [*run.items(), *plain.items()]:
        assert not re.search(r"/|\.bin|secret|results|trainer_state", name) and bytes(tmp_path) not in content


def test_an_adapter_is_merged_only_where_others_could_not_load_its_base(hub, scenes):
    def weights(name):
        return sorted(file for file in hub.repos[f"models/me/{name}"] if re.search("safetensors|adapter", file))

    photo = scenes.photos / "00001.png"
    mu.push_to_hub("vqa", "me/vqa")
    tune("tuned", model="me/vqa", lora=True)
    mu.push_to_hub("tuned", "me/tuned")
    assert weights("tuned") == ["adapter_config.json", "adapter_model.safetensors"]
    assert card_of(hub, "tuned").data.base_model == "me/vqa"
    expected = answers("tuned", photo)
    assert answers("me/tuned", photo) == expected != answers("me/vqa", photo)
    assert_close(
        AutoModelForVisualQuestionAnswering.from_pretrained("me/tuned").state_dict(),
        mu.load_model("tuned")[0].state_dict(),
    )

    mu.push_to_hub("adapter", "me/tuned")
    mu.add_lora(mu.load_model("vqa")[0]).push_to_hub("me/by-method")
    mu.push_to_hub("tuned", "me/vqa")  # it replaces its own base
    assert weights("tuned") == weights("by-method") == weights("vqa") == ["model.safetensors"]
    assert answers("me/vqa", photo) == expected and card_of(hub, "vqa").data.base_model is None


def test_an_adapter_of_pefts_own_goes_up_with_metadata_that_the_hub_accepts(hub):
    model = AutoModelForVisualQuestionAnswering.from_pretrained(Path("vqa").absolute())
    get_peft_model(model, LoraConfig(target_modules=["query"])).save_pretrained("theirs")
    mu.push_to_hub("theirs", "me/theirs")
    assert_close(mu.load_model("me/theirs")[0].state_dict(), mu.load_model("vqa")[0].state_dict())


def test_a_revision_and_a_subfolder_are_obeyed(hub, scenes):
    photo = scenes.photos / "00001.png"
    mu.push_to_hub("vqa", "me/vqa")
    main = dict(hub.repos["models/me/vqa"])
    mu.push_to_hub("adapter", "me/vqa", revision="dev")
    assert hub.repos["models/me/vqa"] == main
    hub.repos["models/me/vqa"] |= {f"x/{name}": file for name, file in hub.branches["models/me/vqa", "dev"].items()}
    expected = answers("adapter", photo)
    assert answers("me/vqa", photo, revision="dev") == expected != answers("me/vqa", photo)
    assert answers("me/vqa", photo, model_kwargs={"subfolder": "x"}) == expected


def test_an_export_goes_up(hub):
    shutil.copy("export/model.onnx", "export/backup.onnx")
    mu.push_to_hub("export", "me/export")
    assert [name for name in hub.repos["models/me/export"] if "onnx" in name] == ["model.onnx"]
    assert mu.predict("me/export", "questions.jsonl", regions="store") == mu.predict(
        "export", "questions.jsonl", regions="store"
    )


def test_an_original_file_is_converted_and_credited(hub):
    hub.repos[f"models/{CASED_TOKENIZER}"] = {path.name: path.read_bytes() for path in Path("bert").glob("*.json")}
    config = mu.UniterConfig(
        vocab_size=52, hidden_size=64, num_attention_heads=1, num_hidden_layers=1, intermediate_size=8
    )
    torch.save(original := mu.UniterForPreTraining(config).state_dict(), "uniter-base.pt")
    mu.push_to_hub("uniter-base.pt", "me/converted")
    card = card_of(hub, "converted")
    assert "Yen-Chun Chen" in card.text and '"me/converted"' in card.text and "`uniter-base.pt`" in card.text
    assert card.data.eval_results is None and "no measured results" in card.text
    weights = safetensors.torch.load(hub.repos["models/me/converted"]["model.safetensors"])
    assert_close(weights, {name: original[name] for name in weights})


def test_a_store_goes_up_and_comes_back(hub, uniter, tmp_path):
    uniter("push", "store", "me/store", "--private")
    scores = [mu.evaluate_model("vqa", "questions.jsonl", regions=regions) for regions in ("store", "me/store")]
    assert scores[0] == scores[1] and "datasets/me/store" in hub.private
    assert len(datasets.load_dataset("me/store", split="train", cache_dir=tmp_path)) == len(mu.RegionStore("store"))


def test_a_large_store_goes_up_in_parts_and_opens_only_when_whole(hub, monkeypatch):
    monkeypatch.setattr(publishing, "FILES_PER_COMMIT", 3)
    for number in range(5):
        mu.save_regions({f"{number}.jpg": random_regions(seed=number)}, "large")
    hub.commits_left = 2
    with pytest.raises(OSError, match="again"):
        mu.push_to_hub("large", "me/large")
    assert "manifest.json" not in hub.repos["datasets/me/large"]
    hub.commits_left = 3
    mu.push_to_hub("large", "me/large")
    assert hub.changes[-1][-1] == "manifest.json" and len(mu.RegionStore("me/large")) == 5


def test_only_what_a_push_wrote_is_replaced_or_deleted(hub):
    mu.push_to_hub("vqa", "me/vqa")
    own = dict.fromkeys(("model_backup.safetensors", "adapter_notes.txt", "text_vectors.onnx"), b"mine")
    hub.repos["models/me/vqa"] |= own
    mu.push_to_hub("export", "me/vqa")
    assert own.items() <= hub.repos["models/me/vqa"].items() and "model.safetensors" not in hub.repos["models/me/vqa"]

    hub.repos["models/me/bert"] = bert = {path.name: path.read_bytes() for path in Path("bert").iterdir()}
    with pytest.raises(ValueError, match=r"config\.json that no push wrote"):
        mu.push_to_hub("vqa", "me/bert")
    assert len(bert) == 4


def test_a_repository_of_format_1_is_updated(hub):
    hub.repos["models/me/old"] = {path.name: path.read_bytes() for path in Path("adapter").iterdir()}
    edit(hub, "old", "- Its scores", "- Not for X-rays.\n- Its scores")
    mu.push_to_hub("vqa", "me/old")
    assert not [name for name in hub.repos["models/me/old"] if name.startswith("adapter")]
    card = card_of(hub, "old")
    assert "Not for X-rays" in card.text and "AutoModel" in card.text and "lora_rank" not in card.text


def test_edits_here_and_on_the_hub_are_both_kept(hub):
    tune("run")
    mu.push_to_hub("run", "me/run", license="mit")
    edit(hub, "run", "- Its scores", "- Not for X-rays.\n- Its scores")
    edit(hub, "run", "tags:", "language: en  # so far\ntags:")
    tune("run", max_steps=3, overwrite=True)
    for question in ("How many?", "Which one?"):
        text = re.sub('text=".*"', f'text="{question}"', Path("run/README.md").read_text("utf-8")) + "\n## Thanks\n"
        Path("run/README.md").write_text(text, "utf-8")
        mu.push_to_hub("run", "me/run")
        assert Path("run/README.md").read_text("utf-8") == text
        for words in ("Not for X-rays", "en  # so far", "license: mit", "3 updates", question, "## Thanks", '"me/run"'):
            assert words in hub.repos["models/me/run"]["README.md"].decode()


def test_a_card_that_is_all_the_users_stays_as_it_is(hub):
    hub.repos["models/me/theirs"] = {"README.md": b"Written on the Hub\r\n"}
    hub.repos["models/me/blank"] = {"README.md": b"---\nlicense: mit\n---\n"}
    for name in ("theirs", "theirs", "blank"):
        mu.push_to_hub("vqa", f"me/{name}")
    assert hub.repos["models/me/theirs"]["README.md"] == b"Written on the Hub\r\n"
    assert card_of(hub, "blank").data.license == "mit" and "## Use" in card_of(hub, "blank").text
    mu.load_model("vqa")[0].push_to_hub("me/by-method")  # with Transformers' blank template
    mu.push_to_hub("vqa", "me/by-method")
    assert "# UNITER" in card_of(hub, "by-method").text and "## Uses" not in card_of(hub, "by-method").text
    for text in (b"Mine\r\n", b"Mine, corrected"):
        Path("vqa/README.md").write_bytes(text)
        mu.push_to_hub("vqa", "me/mine")
        assert hub.repos["models/me/mine"]["README.md"] == text


def test_results_in_a_card_of_format_1_get_a_type_that_the_hub_accepts(hub):
    result = {"task": {"type": "x"}, "dataset": {"name": "the table", "type": "the table"}}
    index = json.dumps([{"name": "vqa", "results": [result | {"metrics": [{"type": "accuracy", "value": 50.0}]}]}])
    text = Path("vqa/README.md").read_text("utf-8").replace("model_name: vqa", f"model-index: {index}")
    Path("vqa/README.md").write_text(text, "utf-8")
    assert "dataset.type" in card_errors(text)[0]
    mu.push_to_hub("vqa", "me/vqa")
    assert card_of(hub, "vqa").data.eval_results[0].dataset_name == "the table"


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ("vqa", {"repo_id": "me/public", "private": True}, "exists and is public"),
        ("vqa", {"token": "hf_wrong"}, "hf auth login"),
        ("vqa", {"repo_id": "other/vqa"}, "hf auth login"),
        ("vqa", {"repo_id": "me/my model"}, "alphanumeric"),
        ("vqa", {"license": "free for all"}, '"license" with value'),
        ("vqa", {"revision": "my branch"}, "Invalid branch name"),
        ("bert", {}, "not a UNITER checkpoint"),
        ("unfinished", {}, "unfinished"),
    ],
)
def test_refusals_name_the_cause_and_commit_nothing(hub, source, options, words):
    HfApi().create_repo("me/public")
    with pytest.raises(MISTAKES, match=words):
        mu.push_to_hub(source, **({"repo_id": "me/new"} | options))
    assert not hub.commits


def test_names_that_the_hub_lacks(hub, uniter):
    assert "No such folder: runs/vqq" in uniter(
        "evaluate", "runs/vqq", "--data", "questions.jsonl", "--regions", "store", fails=True
    )
    mu.push_to_hub("vqa", "me/vqa")
    with pytest.raises(FileNotFoundError, match="not a region store"):
        mu.RegionStore("me/vqa")
