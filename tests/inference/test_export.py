import re

import pytest
import torch
from support import ROOT, read_lines, tiny_config
from torch.testing import assert_close
from transformers import pipeline

import modeling_uniter as mu
from modeling_uniter.checkpoints.hub_files import GRAPHS
from modeling_uniter.inference.export import sample_inputs
from modeling_uniter.inference.opening import open_model
from modeling_uniter.tasks.registry import TASKS

# Pre-training's head and VQA's with its additions are exported below, from trained checkpoints.
# Tracing the layers takes most of the time, and a head that only reads the pooled state can do without them.
HEADS = [(task, {"num_hidden_layers": 0}) for task in ("retrieval", "entailment", "classification")]
HEADS += [("multiple-choice", {}), ("referring", {})]
HEADS += [("nlvr2", {"reasoning_head": head}) for head in ("triplet", "pair", "pair-biattn")]
SHAPES = [(1, 1, 1, 1), (7, 2, 23, 2), (2, 9, 3, 17)]


def assert_same_logits(checkpoint, export):
    model, exported = mu.load_model(checkpoint)[0], open_model(export, None)[0]
    for shape in SHAPES:
        inputs, _ = sample_inputs(
            model, dict(zip(("batch", "choices", "tokens", "regions"), shape, strict=True)) | {None: 2}
        )
        if inputs["input_ids"].ndim == 3 and shape[1] > 1:
            inputs["attention_mask"][0, -1] = 0  # a question with fewer choices
        assert_close(exported(**inputs).logits, model(**inputs).logits.detach(), atol=1e-4, rtol=0)


def test_an_export_replaces_an_earlier_one_and_nothing_else(processor, tmp_path, monkeypatch):
    def write_graphs(model, folder, int8):
        for name in GRAPHS[: 1 if int8 else 3]:
            (folder / name).write_text(str(int8))

    monkeypatch.setattr("modeling_uniter.inference.export._write_graphs", write_graphs)
    monkeypatch.setattr("modeling_uniter.inference.export._largest_difference", lambda *_: 0)
    model, export = tmp_path / "model", tmp_path / "onnx"
    for part in (mu.UniterForPreTraining(tiny_config()), processor):
        part.save_pretrained(model)
    mu.export_model(model, export)
    (export / "README.md").write_text("mine")
    mu.export_model(model, export, int8=True)
    assert [file.read_text() for file in (*export.glob("*.onnx"), export / "README.md")] == ["True", "mine"]


@pytest.mark.parametrize("task", TASKS)
def test_every_head_takes_the_attention_that_is_traced(task):
    (model := TASKS[task].model_class(tiny_config())).set_attn_implementation("eager")
    assert model.uniter.config._attn_implementation == "eager"


@pytest.mark.parametrize("task", ["vqa", "referring"])
def test_the_starters_heads_match_pytorch_though_a_graph_can_skip_nothing(task, processor, tmp_path):
    model = TASKS[task].model_class.from_pretrained(ROOT / f"tests/formats/v3/grounded-{task}")
    model.resize_token_embeddings(len(processor.tokenizer))
    for part in (model, mu.UniterProcessor(processor.tokenizer, aligned=True)):
        part.save_pretrained(tmp_path / "model")
    assert mu.export_model(tmp_path / "model", tmp_path / "onnx")["largest_difference"] < 1e-3


@pytest.mark.parametrize(("task", "variant"), HEADS)
def test_every_head_matches_pytorch_at_other_shapes(task, variant, processor, tmp_path):
    TASKS[task].model_class(tiny_config(**{"num_hidden_layers": 1} | variant)).save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    assert mu.export_model(tmp_path / "model", tmp_path / "onnx")["largest_difference"] < 1e-4
    assert_same_logits(tmp_path / "model", tmp_path / "onnx")


def test_a_pretrained_export_evaluates_and_searches(uniter, searchable, scenes, tmp_path):
    export = tmp_path / "onnx"
    assert len(uniter("export", searchable, "--output-dir", export)["megabytes"]) == 3
    assert_same_logits(searchable, export)
    data = ("--data", scenes.table("pretrain"), "--split", "validation", "--regions", scenes.store)
    for flags in (("--task", "retrieval"), ("--task", "retrieval", "--all-pairs"), ("--objectives", "itm")):
        found, expected = (uniter("evaluate", model, *data, *flags) for model in (export, searchable))
        assert found == pytest.approx({name: expected[name] for name in found}, abs=1e-3) and len(found) > 1
    assert set(uniter("evaluate", export, *data)) == {"itm_loss", "itm_accuracy"}
    hits = [
        mu.build_index(model, tmp_path / f"index-{n}", regions=scenes.store).search("a red circle at the top left")
        for n, model in enumerate((export, searchable))
    ]
    assert [hit["score"] for hit in hits[0]] == pytest.approx([hit["score"] for hit in hits[1]], abs=1e-3)

    assert "no head for 'mlm'" in uniter("evaluate", export, *data, "--objectives", "mlm", fails=True)
    assert "already exists" in uniter("export", searchable, "--output-dir", searchable, fails=True)
    assert "only predicts" in uniter("export", export, "--output-dir", tmp_path / "again", fails=True)
    assert not (tmp_path / "again").exists() and mu.__path__[0].encode() not in (export / "model.onnx").read_bytes()
    (export / "model.onnx").write_bytes((export / "model.onnx").read_bytes()[:999])
    assert "truncated" in uniter("evaluate", export, *data, fails=True)


def test_vqa_in_float32_and_int8(train, searchable, scenes, tmp_path):
    model, rows = tmp_path / "model", read_lines(scenes.table("vqa"))[:50]
    train("vqa", model, model=searchable, validation_split="validation", max_steps=100, learning_rate=2e-3)
    exact, small = (mu.export_model(model, tmp_path / str(int8), int8=int8) for int8 in (False, True))
    assert_same_logits(model, exact["output_dir"])
    expected, *found = (
        [record["answer"] for record in mu.predict(folder, rows, regions=scenes.store)]
        for folder in (model, exact["output_dir"], small["output_dir"])
    )
    assert found[0] == expected and sum(map(str.__eq__, found[1], expected)) >= 45
    assert small["megabytes"]["model.onnx"] < exact["megabytes"]["model.onnx"] and small["largest_difference"] > 1e-5
    together, alone = (mu.predict(small["output_dir"], part, regions=scenes.store) for part in (rows, rows[:1]))
    assert next(iter(together))["score"] == pytest.approx(next(iter(alone))["score"], abs=1e-6)
    ask = pipeline("visual-question-answering", model=exact["output_dir"])
    assert ask(scenes.photos / rows[0]["image"], rows[0]["text"])[0]["answer"] == expected[0]

    cards = [(folder / "README.md").read_text("utf-8") for folder in (model, tmp_path / "False", tmp_path / "True")]
    assert ["model-index" in card for card in cards] == [True, True, False]
    runs = [{}, {}]
    for card, names in zip(cards, runs, strict=False):
        exec(re.search("```python(.*?)```", card, re.S)[1], names)
    assert_close(torch.tensor(runs[1]["logits"]), runs[0]["logits"], atol=1e-4, rtol=0)
