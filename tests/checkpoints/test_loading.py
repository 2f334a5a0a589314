import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import ROOT, read_json
from torch.testing import assert_close
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForVisualQuestionAnswering,
    AutoTokenizer,
)

import modeling_uniter as mu
from modeling_uniter.checkpoints.loading import read_checkpoint
from modeling_uniter.inference.opening import open_model
from modeling_uniter.model.packing import TextInputs
from modeling_uniter.runtime.errors import UserError
from modeling_uniter.tasks.registry import TASKS, get_task


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats/v1", tmp_path / "project"))


def change_json(path, **changes):
    Path(path).write_text(json.dumps(read_json(path) | changes))


def change_weights(folder, part, change):
    weights = load_file(path := f"{folder}/model.safetensors")
    changed = {name: change(value) if part in name else value.clone() for name, value in weights.items()}
    save_file({name: value for name, value in changed.items() if value is not None}, path)


def change_tokenizer(folder, change):
    rules = read_json(path := f"{folder}/tokenizer.json")
    change(rules["model"]["vocab"])
    Path(path).write_text(json.dumps(rules))


def add_token(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["[SHOP]"])
    tokenizer.save_pretrained(folder)


def logits(model):
    processor = mu.UniterProcessor.from_pretrained("vqa")
    return model.eval()(**processor(text="a red circle", regions=next(iter(mu.RegionStore("store").values())))).logits


def trained(adapter):
    for weight in adapter.parameters():
        weight.data += weight.requires_grad * 0.1 * torch.randn_like(weight)
    return adapter


CHANGES = {
    "head": lambda: change_weights("vqa", "vqa_output.3.bias", lambda value: value + 1),
    "shortlist": lambda: change_weights("vqa", "linear_path", lambda value: value + 1),
    "config": lambda: change_json("vqa/config.json", hidden_act="relu"),
    "tokenizer": lambda: change_tokenizer("vqa", lambda ids: ids.update(red=ids["blue"], blue=ids["red"])),
    "extractor": lambda: change_json("vqa/processor_config.json", extractor=None),
}


@pytest.mark.parametrize("part", CHANGES)
def test_identity_follows_content_and_not_place(part):
    before = read_checkpoint("vqa")
    before.processor(text=["a", "a red circle"])
    assert read_checkpoint(shutil.copytree("vqa", "copy")).digest() == before.digest()
    CHANGES[part]()
    assert read_checkpoint("vqa").digest() != before.digest()


FAULTS = {
    "no tokenizer": (lambda folder: Path(folder, "tokenizer.json").unlink(), "tokenizer"),
    "more words": (lambda folder: change_tokenizer(folder, lambda ids: ids.update(zebra=len(ids))), "53 words"),
    "cut config": (lambda folder: Path(folder, "config.json").write_text('{"model_'), r"config\.json is truncated"),
    "config's type": (lambda folder: change_json(f"{folder}/config.json", hidden_size="wide"), "hidden_size"),
    "config's value": (lambda folder: change_json(f"{folder}/config.json", num_attention_heads=3), "heads"),
}
WEIGHT_FAULTS = {
    "NaN": (lambda: change_weights("vqa", "word_embeddings", lambda value: value * torch.nan), "NaN.*word_embeddings"),
    "no head": (lambda: change_weights("vqa", "vqa_output", lambda value: None), "lacks weights of vqa_output"),
    "cut": (lambda: Path("vqa/model.safetensors").write_bytes(b"\0" * 9), "truncated"),
    "other sizes": (lambda: change_json("vqa/config.json", intermediate_size=4), "does not fit the weights"),
    "added token": (lambda: add_token("vqa"), "word_embeddings.*tokenizer"),
    "no config": (lambda: [Path("vqa", name).unlink() for name in ("config.json", "run.json")], r"config\.json"),
}


@pytest.mark.parametrize("folder", ["vqa", "adapter", "export"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_damaged_folder_is_a_users_mistake_on_every_route(folder, fault):
    damage, words = FAULTS[fault]
    damage(folder)
    with pytest.raises(UserError, match=words):
        mu.predict(folder, "questions.jsonl", regions="store")


@pytest.mark.parametrize("fault", WEIGHT_FAULTS)
def test_weights_are_named_as_the_cause(fault):
    damage, words = WEIGHT_FAULTS[fault]
    damage()
    with pytest.raises(UserError, match=words):
        mu.load_model("vqa")


def test_a_text_model_needs_its_tokenizer():
    Path("bert/tokenizer.json").unlink()
    with pytest.raises(UserError, match="tokenizer"):
        read_checkpoint("bert")


@pytest.mark.parametrize("start", ["bert", "model"])
def test_a_starts_added_token_gets_a_row(start):
    add_token(start)
    model, processor = mu.start_model(mu.load_examples("vqa", "questions.jsonl", "store"), start)
    table, stored = model.get_input_embeddings().weight, read_checkpoint(start).state
    assert len(table) == 53 and processor.tokenizer.encode("[SHOP]")[1] == 52
    assert_close(table[:52], stored["uniter.embeddings.word_embeddings.weight"])


@pytest.mark.parametrize("name", ["vqq", "runs/vqq", "./my runs/vqq"])
def test_a_mistyped_folder_is_named_offline(name, uniter):
    assert f"No such folder: {name}" in uniter(
        "predict", name, "--data", "questions.jsonl", "--regions", "store", fails=True
    )


def test_an_adapter_finds_its_base_in_a_renamed_project_by_content(tmp_path, monkeypatch):
    Path("models").mkdir()
    adapter = trained(mu.add_lora(mu.load_model(shutil.copytree("vqa", "models/base"))[0]))
    adapter.save_pretrained("tuned/first")
    monkeypatch.chdir(Path.cwd().rename(tmp_path / "renamed"))
    assert_close(logits(mu.load_model("tuned/first")[0]), logits(adapter), atol=1e-4, rtol=0)
    change_weights("models/base", "uniter.pooler", lambda value: value + 1)
    with pytest.raises(UserError, match="other weights than those now in"):
        mu.load_model("tuned/first")


def test_an_adapter_of_format_1_takes_no_other_base():
    assert read_checkpoint("adapter").sources[1] == str(Path("vqa").absolute())
    change_weights("vqa", "query.weight", lambda value: value + 1)
    with pytest.raises(UserError, match="other weights"):
        mu.load_model("adapter")
    shutil.rmtree("vqa")
    with pytest.raises(UserError, match=r"/project/vqa.*base_model_name_or_path"):
        mu.load_model("adapter")


def test_the_auto_classes_load_our_adapters():
    merged = mu.load_model("adapter")[0]
    assert_close(logits(AutoModelForVisualQuestionAnswering.from_pretrained("adapter")), logits(merged))
    assert_close(AutoModel.from_pretrained("adapter").state_dict(), merged.uniter.state_dict())
    halved = mu.UniterForVisualQuestionAnswering.from_pretrained("adapter", dtype=torch.bfloat16)
    assert halved.dtype == torch.bfloat16 and halved.config.id2label == merged.config.id2label


@pytest.mark.parametrize("targets", [["query", "value"], "all-linear"])
@pytest.mark.parametrize("auto", [AutoModelForSequenceClassification, AutoModelForVisualQuestionAnswering])
def test_an_adapter_of_pefts_own_loads_with_its_new_head(auto, targets):
    base = auto.from_pretrained("model", num_labels=5)
    adapter = trained(get_peft_model(base, LoraConfig(task_type="SEQ_CLS", target_modules=targets)))
    adapter.save_pretrained("theirs")
    for loaded in (mu.load_model("theirs")[0], auto.from_pretrained("theirs", num_labels=5)):
        assert type(loaded) is type(base)
        assert_close(logits(loaded), logits(adapter), atol=1e-4, rtol=0)


def test_a_converted_checkpoint_is_known_as_the_papers():
    sizes = {"hidden_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1, "intermediate_size": 8}
    torch.save(mu.UniterForPreTraining(mu.UniterConfig(vocab_size=52, **sizes)).state_dict(), "original.pt")
    mu.convert_checkpoint("original.pt", "converted", tokenizer="bert")
    assert read_json("converted/config.json")["converted"] and not read_checkpoint("model").config.converted
    change_json("converted/config.json", converted=False)  # as in format 1
    assert read_checkpoint("converted").config.converted


def test_a_plugins_head_and_its_adapter_load_like_ours(monkeypatch):
    class Counter(mu.UniterForSequenceClassification):
        tasks = ("counting",)

    class Counting(type(TASKS["classification"])):
        name, model_class = "counting", Counter

    monkeypatch.setattr(TASKS, "_entries", dict(TASKS._entries))
    mu.register_task(Counting)
    adapter = trained(mu.add_lora(Counter.from_pretrained("model", num_labels=3)))
    adapter.save_pretrained("tuned")
    model, processor = mu.load_model("tuned")
    for part in (model, processor):
        part.save_pretrained("merged")
    loaded = mu.load_model("merged")[0]
    assert type(loaded) is Counter and read_json("tuned/adapter_config.json")["base_model_name_or_path"] != "model"
    assert_close(logits(loaded), logits(adapter), atol=1e-4, rtol=0)


def with_a_new_token(model, processor):
    processor.tokenizer.add_tokens(["[SHOP]"])
    model.resize_token_embeddings(len(processor.tokenizer))
    model.get_input_embeddings().weight.data[-1].normal_()
    return model


QUERIES = r"uniter\..*query"
ADAPTING = {
    "ours": lambda model, processor: mu.add_lora(with_a_new_token(model, processor)),
    "PEFT's": lambda model, processor: get_peft_model(
        with_a_new_token(model, processor), LoraConfig(target_modules=QUERIES)
    ),
    "PEFT's, with tokens that train": lambda model, processor: get_peft_model(
        with_a_new_token(model, processor),
        LoraConfig(target_modules=QUERIES, trainable_token_indices={"uniter.embeddings.word_embeddings": [52]}),
    ),
}


@pytest.mark.parametrize("start", ["vqa", "model"])
@pytest.mark.parametrize("way", ADAPTING)
def test_an_adapter_keeps_added_tokens(start, way):
    model, processor = mu.load_model(start)
    adapter = trained(ADAPTING[way](model, processor)).eval()
    for part in (adapter, processor):
        part.save_pretrained("tuned")
    inputs = processor(text="a [SHOP] circle", regions=next(iter(mu.RegionStore("store").values())))
    loaded = mu.load_model("tuned")[0]
    assert_close(loaded(**inputs).logits, adapter(**inputs).logits, atol=1e-4, rtol=0)
    text = TextInputs.of(inputs)
    assert_close(loaded.sentences.vectors(text), model.sentences.vectors(text))


def test_tokens_are_not_added_behind_an_adapters_back():
    model, processor = mu.load_model("vqa")
    with pytest.raises(UserError, match="before `add_lora`"):
        with_a_new_token(mu.add_lora(model), processor)


def test_a_prompt_tuned_adapter_is_left_to_peft():
    settings = PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=4)
    adapter = trained(get_peft_model(AutoModelForVisualQuestionAnswering.from_pretrained("vqa"), settings))
    adapter.save_pretrained("tuned")
    with pytest.raises(UserError, match=r"prompt learning \(PROMPT_TUNING\).*PeftModel"):
        mu.load_model("tuned")
    opened = PeftModel.from_pretrained(AutoModelForVisualQuestionAnswering.from_pretrained("vqa"), "tuned")
    assert_close(logits(opened), logits(adapter))


@pytest.mark.parametrize("task", [None, "retrieval", "foils"])
def test_a_model_to_run_is_neither_drawn_nor_hashed(searchable, monkeypatch, task):
    checkpoint = read_checkpoint(searchable)
    checkpoint.config.task = task or checkpoint.config.task
    built = checkpoint.build(get_task(checkpoint.config.task).model_class, checkpoint.config)
    assert mu.load_model(searchable, task)[0].start_digest == built.start_digest
    for name in ("build", "identify"):
        monkeypatch.setattr(type(checkpoint), name, None)
    model = open_model(searchable, task)[0]
    torch.testing.assert_close(model.state_dict(), built.state_dict(), atol=0, rtol=0)
    assert (model.task, model.name_or_path, model.training) == (built.task, built.name_or_path, False)
    assert [one.requires_grad for one in model.parameters()] == [one.requires_grad for one in built.parameters()]
