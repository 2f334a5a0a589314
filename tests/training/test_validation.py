"""Validation rows reach nothing that is fitted, and a run never ends below its start."""

import multiprocessing
import random
import zlib

import pytest
import torch
from safetensors.torch import load_file
from support import FEATURES, aligned_model, detected_store, interrupted_after, read_json, read_lines
from torch.testing import assert_close
from transformers import AutoTokenizer

import modeling_uniter as mu
from modeling_uniter.tasks.registry import TASKS

LAST = {"train_split": None, "load_best_model_at_end": False, "max_steps": 2}
TOSSED = {"text", "label", "answers", "box", "foil", "rationale_label"}


def tossed(rows, is_aside, seed):
    """The rows set aside get the words and targets of others, by chance."""
    rng = random.Random(seed)
    return [
        row | {name: rng.choice(rows)[name] for name in sorted(TOSSED & row.keys())} if aside else row
        for row, aside in zip(rows, is_aside, strict=True)
    ]


def rows_aside(task, rows, store):
    numbered = [row | {"id": place} for place, row in enumerate(rows)]
    ids = {row["id"] for row in mu.load_examples(task, numbered, store).split_by_photo(0.2)[1][:]}
    return [place in ids for place in range(len(rows))]


def assert_same_model(first, second):
    assert read_json(first / "config.json") == read_json(second / "config.json")
    assert_close(*(load_file(folder / "model.safetensors") for folder in (first, second)), atol=0, rtol=0)


@pytest.mark.parametrize("task", TASKS)
def test_other_validation_rows_give_the_same_model(task, train, scenes, tmp_path):
    """With the `laptop` recipe, whose additions use every fitter for features that the starter does not read."""
    rows = [row for row in read_lines(scenes.table(task)) if row["split"] == "train"][:48]
    fitted = {"linear_steps": 3} if "linear_steps" in TASKS[task].settings else {}
    for seed in (0, 1):
        table = tossed(rows, rows_aside(task, rows, scenes.store), seed)
        train(task, tmp_path / str(seed), train=table, validation_fraction=0.2, **LAST, **fitted)
    assert_same_model(tmp_path / "0", tmp_path / "1")


@pytest.fixture
def aligned(scenes, tmp_path, monkeypatch):
    """A tiny descendant of the starter, its store, and a text tower that gives each sentence a random vector."""

    def text_features(_, texts):
        generators = (torch.Generator().manual_seed(zlib.crc32(text.encode())) for text in texts)
        return torch.nn.functional.normalize(torch.stack([torch.randn(FEATURES, generator=g) for g in generators]))

    monkeypatch.setattr(mu.UniterProcessor, "text_features", text_features)
    tokenizer, answers = AutoTokenizer.from_pretrained(scenes.bert), dict(enumerate(["red", "blue", "white", "yellow"]))
    model = aligned_model(mu.UniterForVisualQuestionAnswering, vocab_size=len(tokenizer), id2label=answers, task="vqa")
    model.save_pretrained(tmp_path / "start")
    mu.UniterProcessor(tokenizer, aligned=True).save_pretrained(tmp_path / "start")
    return {"model": tmp_path / "start", "regions": detected_store(tmp_path / "store", 40)}


@pytest.mark.parametrize(("task", "column"), [("classification", "label"), ("vqa", "answers")])
def test_the_starters_fitters_see_no_validation_label(task, column, aligned, train, tmp_path):
    rng = random.Random(0)
    rows = [{"image": key, "text": "red", column: rng.choice(["red", "green"])} for key in aligned["regions"]]
    is_aside, other = rows_aside(task, rows, aligned["regions"]), {"red": "green", "green": "red"}
    turned = [row | {column: other[row[column]]} if aside else row for row, aside in zip(rows, is_aside, strict=True)]
    for name, table in (("tossed", rows), ("turned", turned)):
        train(task, tmp_path / name, train=table, validation_fraction=0.2, **LAST, **aligned)
    assert_same_model(tmp_path / "tossed", tmp_path / "turned")


def test_a_label_of_validation_rows_alone_is_named_and_not_counted(train, scenes, tmp_path):
    rows = read_lines(scenes.table("classification"))[:40]
    is_aside = rows_aside("classification", rows, scenes.store)
    rows = [row | {"label": "rare" if aside else "usual"} for row, aside in zip(rows, is_aside, strict=True)]
    assert "accuracy" in train("classification", tmp_path, train=rows, validation_fraction=0.2, **LAST)
    kept, aside = mu.load_examples("classification", rows, scenes.store).split_by_photo(0.2)
    config = mu.start_model(kept, scenes.bert, validation=aside, balance=1)[0].config
    assert list(config.label2id) == list(read_json(tmp_path / "config.json")["label2id"]) == ["rare", "usual"]
    assert_close(torch.tensor(config.label_offsets).exp(), torch.tensor([1 / (len(kept) + 1), 1]))


def test_a_model_that_was_started_on_validation_rows_is_refused(scenes, tmp_path):
    examples = mu.load_examples("classification", read_lines(scenes.table("classification"))[:40], scenes.store)
    parts, arguments = examples.split_by_photo(0.2), mu.UniterTrainingArguments(tmp_path)
    model, processor = mu.start_model(examples, scenes.bert)
    with pytest.raises(mu.UserError, match=r"fitted this model to 4 of the 4 validation photos"):
        mu.UniterTrainer(mu.add_lora(model), arguments, None, *parts, processor)
    model, processor = mu.start_model(parts[0], scenes.bert, validation=parts[1])
    assert "eval_accuracy" in mu.UniterTrainer(model, arguments, None, *parts, processor).evaluate()


def test_a_shortlist_sees_no_validation_row(pretrained, scenes, tmp_path, monkeypatch):
    monkeypatch.setitem(mu.fit_shortlist.__globals__["SHORTLIST"], "linear_steps", 3)
    rows = read_lines(scenes.table("pretrain"))[::20]
    for seed in (0, 1):
        table = tossed(rows, [row["split"] != "train" for row in rows], seed)
        mu.fit_shortlist(pretrained, table, tmp_path / str(seed), regions=scenes.store)
    assert_same_model(tmp_path / "0", tmp_path / "1")


def misleading(model, store, count=30):
    """Validation rows that the model gets right, and training rows that teach it another answer."""
    rows = [{"image": key, "text": "what colour is the circle"} for key in list(store)[:count]]
    answers = [record["answer"] for record in mu.predict(model, rows[:3], regions=store)]
    wrong = next(name for name in read_json(model / "config.json")["id2label"].values() if name not in answers)
    validation = [row | {"answers": answer} for row, answer in zip(rows, answers, strict=False)]
    return {"train": [row | {"answers": wrong} for row in rows[3:]], "validation": validation, "train_split": None}


@pytest.fixture(scope="module")
def doomed(train, scenes, tmp_path_factory):
    train("vqa", start := tmp_path_factory.mktemp("start"))
    steep = {"model": start, "max_steps": 8, "learning_rate": 0.05, "warmup_steps": 0}
    return misleading(start, mu.RegionStore(scenes.store)) | steep


def accuracy(folder, run, store):
    return mu.evaluate_model(folder, run["validation"], regions=store)["accuracy"]


@pytest.mark.parametrize("lora", [False, True])
def test_a_run_that_only_does_harm_ends_with_its_start_also_when_resumed(lora, doomed, train, scenes, tmp_path, caplog):
    with interrupted_after(4):
        train("vqa", tmp_path, **doomed, lora=lora)
    result = train("vqa", tmp_path, **doomed, lora=lora)
    assert (result["best_step"], result["accuracy"], accuracy(tmp_path, doomed, scenes.store)) == (0, 100, 100)
    assert "accuracy worse: 0, from 100" in caplog.text
    card = (tmp_path / "README.md").read_text("utf-8")
    assert "that its run began with" in card and "was trained here" not in card and "| `accuracy` | 100 |" in card


def test_the_start_is_compared_on_all_rows_and_not_on_the_sample(doomed, train, tmp_path, monkeypatch):
    monkeypatch.setattr("modeling_uniter.training.validation._sample", lambda examples: examples.select([0]))
    flattering = doomed["validation"][0] | {"answers": doomed["train"][0]["answers"]}
    result = train("vqa", tmp_path, **doomed | {"validation": [flattering, *doomed["validation"][1:]]})
    assert (result["best_step"], round(result["accuracy"])) == (0, 67)


def test_a_state_of_another_run_is_a_start_too(doomed, train, scenes, tmp_path):
    run = doomed | {"validation": None, "save_strategy": "steps", "save_steps": 8}
    train("vqa", tmp_path / "first", **run)
    state, taught = tmp_path / "first" / "checkpoint-8", doomed["train"][0]["answers"]
    run |= {"validation": [row | {"answers": taught} for row in doomed["validation"]], "max_steps": 12}
    with pytest.MonkeyPatch.context() as patch:  # its own updates now undo the lesson
        patch.setattr(mu.UniterTrainer, "training_step", unlearn)
        result = train("vqa", tmp_path / "second", **run, resume_from_checkpoint=str(state))
    assert (result["best_step"], result["accuracy"]) == (8, 100)


def unlearn(trainer, model, *_):
    with torch.no_grad():
        model.vqa_output[3].bias[model.config.label2id[trainer.corpora[0].examples[0]["answers"][0]]] = -1e4
    return torch.tensor(0.0)


@pytest.mark.parametrize("lora", [False, True])
def test_where_fitting_did_the_harm_the_run_ends_with_the_checkpoint(lora, aligned, train, tmp_path):
    run = misleading(aligned["model"], aligned["regions"]) | aligned
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("modeling_uniter.training.fitting.answer_frequencies", lambda c, e: 1e30 * c.labels(e, [0])[0])
        result = train("vqa", tmp_path / "run", **run, lora=lora)
    assert (result["best_step"], result["accuracy"], accuracy(tmp_path / "run", run, run["regions"])) == (0, 100, 100)


@pytest.mark.parametrize(("keep_best", "wanted"), [(None, 100), (False, 0)])
def test_the_trainer_does_the_same_unless_told_not_to(keep_best, wanted, doomed, scenes, tmp_path):
    parts = [mu.load_examples("vqa", doomed[name], scenes.store) for name in ("train", "validation")]
    model, processor = mu.start_model(parts[0], doomed["model"])
    arguments = mu.UniterTrainingArguments(tmp_path, max_steps=8, learning_rate=0.05, save_strategy="no")
    mu.UniterTrainer(model, arguments, None, *parts, processor, keep_best=keep_best).train()
    assert accuracy((model.eval(), processor), doomed, scenes.store) == wanted


@pytest.mark.parametrize("asked", [None, "fork"])
def test_workers_that_run_the_text_tower_are_not_forked_once_cuda_has_started(asked, aligned, tmp_path, monkeypatch):
    rows = [{"image": key, "text": "red", "answers": "red"} for key in aligned["regions"]]
    examples = mu.load_examples("vqa", rows, aligned["regions"])
    model, processor = mu.start_model(examples, aligned["model"])
    workers = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": asked}
    trainer = mu.UniterTrainer(model, mu.UniterTrainingArguments(tmp_path, **workers), None, examples, None, processor)
    spawn = multiprocessing.get_context("spawn")
    assert trainer.get_train_dataloader().multiprocessing_context is not spawn
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert trainer.get_train_dataloader().multiprocessing_context is spawn
