import json
import shutil
from dataclasses import replace

import datasets
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import PAPERS_OBJECTIVES, hub_model, random_regions, read_json, read_lines, shared, write_lines
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, TrainingArguments

import modeling_uniter as mu
from modeling_uniter.runtime.errors import UserError
from modeling_uniter.training.arguments import override, read_recipe

NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
PLAIN_STEPS = NO_DROPOUT | {"optim": "sgd", "learning_rate": 0.1, "max_steps": 6, "batch_size": 10}


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("task", ["pretrain", "referring", "retrieval", "vcr"])
def test_splitting_a_batch_does_not_change_the_update(train, tmp_path, task):
    objectives = {"objectives": PAPERS_OBJECTIVES} if task == "pretrain" else {}  # ITC contrasts within each part
    for parts in (1, 3):
        train(task, tmp_path / str(parts), **PLAIN_STEPS, **objectives, micro_batches=parts)
    assert_close(weights(tmp_path / "3"), weights(tmp_path / "1"), atol=2e-5, rtol=1e-4)


def test_corpora_and_objectives_follow_their_ratios(scenes, tmp_path):
    regions = {str(index): random_regions(seed=index) for index in range(4)}
    first, second = (
        mu.load_examples("pretrain", [{"image": key, "text": f"{word} {'a ' * int(key)}"} for key in regions], regions)
        for word in ("red", "blue")
    )
    model, processor = mu.start_model(first, scenes.bert)
    corpora = [mu.Corpus(first, {"itm": 1, "mlm": 3}), mu.Corpus(second, {"mrc": 1, "mrc_kl": 1, "mrfr": 1}, ratio=2)]
    arguments = mu.UniterTrainingArguments(tmp_path, max_steps=2000, batch_size=2, micro_batches=2)
    sources = [key.source for (key,) in mu.UniterTrainer(model, arguments, None, corpora, None, processor).stream]
    assert sources[::2] == sources[1::2]
    assert [sources.count(place) / 4000 for place in range(5)] == pytest.approx([0.1, 0.3, 0.2, 0.2, 0.2], abs=0.03)

    arguments = mu.UniterTrainingArguments(tmp_path, max_steps=40, logging_steps=40, save_strategy="no")
    trainer = mu.UniterTrainer(model, arguments, None, corpora, {"blue": second}, processor, allow_overlap=True)
    trainer.train()
    assert {f"{name}_loss" for name in ("itm", "mlm", "mrc", "mrc_kl", "mrfr")} < trainer.state.log_history[0].keys()
    assert {"eval_blue_itm_accuracy", "eval_blue_mrc_kl_accuracy", "eval_blue_mrfr_loss"} < trainer.evaluate().keys()


def test_a_recipe_file_lists_corpora_and_a_flag_beats_it(uniter, scenes, tmp_path):
    entry = f"{{table: {scenes.table('pretrain')}, regions: {scenes.store}, split: train"
    (tmp_path / "r.yaml").write_text(
        f"Learning-Rate: 1e-3\nmax_steps: 9\nlinear_steps: 0\ncorpora:\n- {entry}}}\n- {entry}, mix: mlm}}\n"
    )
    command = (
        "train",
        "pretrain",
        "--recipe",
        tmp_path / "r.yaml",
        "--model",
        scenes.bert,
        "--output-dir",
        tmp_path / "o",
    )
    assert uniter(*command, "--max-steps", 2)["steps"] == 2
    assert read_recipe("pretrain", tmp_path / "r.yaml")["learning_rate"] == 1e-3
    assert "--overwrite" in uniter(*command, fails=True)
    assert not {"batch_tokens", "micro_batches"} & override(read_recipe("vqa", "base"), {"batch_size": 4}).keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"report_to": "tensorbored"}, "tensorbored. Install"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size does not work"),
        ({"teacher_weight": 0.3}, "does nothing without --teacher"),
        ({"hub_revision": "dev"}, "does nothing without --push-to-hub"),
        ({"lr_scheduler_type": "steep"}, "steep"),
        ({"recipe": {"validation_sets": [{"tabel": "t.csv"}]}}, "Entry 1 .* Did you mean `table`"),
        ({"head_lr_multiplier": -1}, "cannot be negative"),
        ({"load_best_model_at_end": True}, "needs --validation"),
        ({"early_stopping_patience": 1}, "needs --validation"),
        ({"metric_for_best_model": "f1", "validation_fraction": 0.1}, "to: accuracy"),
    ],
)
def test_options_that_cannot_work_are_refused(train, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        train("vqa", tmp_path, **options)


def test_no_option_is_silently_dropped(train, tmp_path):
    variants = {"plain": {}, "smooth": {"label_smoothing_factor": 0.3}, "noisy": {"neftune_noise_alpha": 50}}
    runs = [train("classification", tmp_path / name, lora_rank=4, **more) for name, more in variants.items()]
    assert len({run["train_loss"] for run in runs}) == 3
    assert read_json(tmp_path / "plain" / "adapter_config.json")["r"] == 4
    with pytest.raises(UserError, match="no labels to smooth"):
        train("retrieval", tmp_path / "ranked", label_smoothing_factor=0.1)


def test_validating_on_training_photos_must_be_meant(train, scenes, tmp_path):
    rows = [{name: row[name] for name in ("image", "text", "answers")} for row in read_lines(scenes.table("vqa"))[:20]]
    data = {"train": rows, "train_split": None, "validation": rows[:4]}
    with pytest.raises(UserError, match="also in the training data"):
        train("vqa", tmp_path, **data)
    assert "accuracy" in train("vqa", tmp_path, **data, allow_overlap=True)


def test_validation_sets_of_one_name_are_all_scored(train, scenes, tmp_path):
    sets = [{"table": scenes.table("vqa"), "name": name} for name in ("val", "val", None)]
    result = train("vqa", tmp_path, recipe={"validation_sets": sets}, load_best_model_at_end=False, max_steps=1)
    assert result["val_accuracy"] == result["val2_accuracy"] == result["set3_accuracy"]


def test_a_run_ends_with_its_best_weights_though_it_saves_no_state(train, scenes, tmp_path):
    """The validation labels are far lower, so learning makes the figure better and then worse."""
    rows = read_lines(scenes.table("classification"))[::8]
    rows = [row | {"label": 4.5 + n % 2 if row["split"] == "train" else 0.25} for n, row in enumerate(rows)]
    options = {"train": rows, "train_split": None, "max_steps": 8, "learning_rate": 1e-3, "problem_type": "regression"}
    best = train("classification", tmp_path / "best", **options)
    log = read_json(tmp_path / "best" / "trainer_state.json")["log_history"]
    seen = {entry["step"]: entry["eval_mse"] for entry in log[:-1] if "eval_mse" in entry}
    assert best["best_step"] == 2 and best["mse"] == seen[2] == min(seen.values()) < seen[8] - 0.3
    assert not list(tmp_path.glob("best/checkpoint-*"))
    assert mu.evaluate_model(tmp_path / "best", rows, regions=scenes.store)["mse"] == pytest.approx(best["mse"])
    assert train("classification", tmp_path / "last", **options, load_best_model_at_end=False)["mse"] == seen[8]


def test_looking_for_the_best_weights_costs_little(train, tmp_path, monkeypatch):
    monkeypatch.setattr("modeling_uniter.training.validation.MOST_PAIRS", 100)
    result = train("retrieval", tmp_path, validation_fraction=0.04, max_steps=8)
    log = [entry for entry in read_json(tmp_path / "trainer_state.json")["log_history"] if "eval_loss" in entry]
    assert [(entry["step"], "eval_mean_recall" in entry) for entry in log] == [
        *((n, False) for n in (2, 4, 6, 8)),
        (8, True),
    ]
    assert result["loss"] == min(entry["eval_loss"] for entry in log)


def test_the_papers_model_gets_only_the_additions_asked_for(train, pretrained, tmp_path):
    start = shutil.copytree(pretrained, tmp_path / "converted")
    (start / "config.json").write_text(json.dumps(read_json(start / "config.json") | {"converted": True}))
    for name, recipe in (("plain", None), ("asked", "laptop")):
        train("retrieval", tmp_path / name, model=start, recipe=recipe, linear_steps=None)
    plain, asked = (read_json(tmp_path / run / "config.json")["additions"] for run in ("plain", "asked"))
    assert plain == {} and "linear_path" in asked


def test_use_cpu_reaches_the_extractor(train, scenes, tmp_path):
    elsewhere = replace(mu.load_extractor("pixels", cells=2), device="meta")
    rows = read_lines(scenes.table("vqa"))[:4]
    train("vqa", tmp_path, train=rows, regions=None, images=scenes.photos, extractor=elsewhere, use_cpu=True)
    key = rows[0]["image"]
    assert_close(mu.RegionStore(tmp_path / "regions")[key].features, mu.RegionStore(scenes.store)[key].features)


def test_launched_processes_on_apple_silicon_use_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    told = []
    monkeypatch.setattr(TrainingArguments, "__post_init__", lambda args: told.append(args.use_cpu) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        mu.UniterTrainingArguments(tmp_path)
    assert told == [True]


def test_the_schedule_is_the_originals_one_update_later(scenes, tmp_path):
    case = read_json(shared("reference/parity/numbers.json"))["learning_rate"]
    examples = mu.load_examples("vqa", scenes.table("vqa"), scenes.store)
    model, processor = mu.start_model(examples, scenes.bert)
    recipe = {
        name: read_recipe("vqa", "base")[name]
        for name in ("learning_rate", "warmup_steps", "max_steps", "head_lr_multiplier")
    }
    trainer = mu.UniterTrainer(model, mu.UniterTrainingArguments(tmp_path, **recipe), None, examples, None, processor)
    trainer.create_optimizer_and_scheduler(recipe["max_steps"])
    for update, rate in case["at_update"].items():
        assert recipe["learning_rate"] * trainer.lr_scheduler.lr_lambdas[0](int(update)) == pytest.approx(
            rate, abs=1.1e-8
        )
    assert sorted(set(trainer.lr_scheduler.base_lrs)) == pytest.approx([8e-5, 8e-4])


def test_photos_or_embedded_pictures_in_one_command(uniter, scenes, tmp_path):
    pictures = [Image.open(scenes.photos / f"0000{index}.png") for index in range(3)]
    captions = [["a red circle", "red"], ["blue"], ["green", "a"]]
    datasets.Dataset.from_dict({"image": pictures, "caption": captions}).save_to_disk(tmp_path / "hub")
    (tmp_path / "t.csv").write_text("image,caption\n00000.png,red\n00001.png,blue\n00002.png,green\n")
    for name, source in (("a", [tmp_path / "hub"]), ("b", [tmp_path / "t.csv", "--images", scenes.photos])):
        options = ("--column", "text=caption", "--extractor", "pixels", "--model", scenes.bert, "--max-steps", 2)
        options += ("--linear-steps", 2)
        uniter("train", "pretrain", "--train", *source, *options, "--output-dir", tmp_path / name)
        assert len(mu.RegionStore(tmp_path / name / "regions")) == 3
    result = uniter("evaluate", tmp_path / "a", "--task", "retrieval", "--data", tmp_path / "hub", *options[:2])
    assert result["image_r5"] == 100


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert"])
def test_text_models_give_their_own_states(kind, scenes, processor, tmp_path):
    sizes = {
        "vocab_size": len(processor.tokenizer),
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    text_model = AutoModel.from_config(
        AutoConfig.for_model(kind, **sizes, pad_token_id=0, initializer_range=0.3)
    ).eval()
    text_model.save_pretrained(tmp_path)
    processor.tokenizer.save_pretrained(tmp_path)
    model, _ = mu.start_model(mu.load_examples("pretrain", scenes.table("pretrain"), scenes.store), tmp_path)
    ids = processor(text="a red circle")["input_ids"]
    assert_close(model.uniter.eval()(ids).last_hidden_state, text_model(ids).last_hidden_state, atol=1e-4, rtol=1e-4)


def test_the_default_model_starts_and_reports_new_weights(scenes, caplog):
    hub_model("sentence-transformers/all-MiniLM-L6-v2")
    model, _ = mu.start_model(mu.load_examples("vqa", scenes.table("vqa"), scenes.store))
    assert model.config.hidden_size == 384 and "Newly initialised: uniter.img_embeddings, vqa_output" in caplog.text


def broken(**changes):
    regions = {"a": random_regions(), "b": random_regions(seed=1)}
    return [{"image": "a", "text": "red"}, {"image": "b", "text": "blue"} | changes], regions


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("ids", "row 2: token id 999 is past the model's vocabulary"),
        ("nan", "features of '?b.* contain NaN"),
        ("width", "features of width 24, but the model takes width 192"),
        ("extractor", "'pixels'.*'detr'"),
        ("one photo", "needs mismatched pairs"),
    ],
)
def test_bad_input_is_refused_before_training(train, pretrained, tmp_path, fault, message):
    rows, regions = broken(**{"ids": {"text": None, "input_ids": [999]}, "one photo": {"image": "a"}}.get(fault, {}))
    if fault == "nan":
        regions["b"].features[0, 0] = torch.nan
    for photo in regions.values():
        photo.extractor = {"name": "detr"} if fault == "extractor" else None
    start = {"model": pretrained} if fault in ("width", "extractor") else {}
    with pytest.raises(ValueError, match=message):
        train("pretrain", tmp_path / "out", train=rows, train_split=None, regions=regions, **start)
    assert not list(tmp_path.glob("out/*"))


def test_compiling_and_bfloat16_keep_the_loss(train, tmp_path):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    variants = {"plain": {}, "compiled": {"torch_compile_backend": "eager"}, "half": {"bf16": True}}
    loss = {name: train("vqa", tmp_path / name, **PLAIN_STEPS, **more)["train_loss"] for name, more in variants.items()}
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] and not torch._dynamo.utils.counters["graph_break"]
    assert loss["compiled"] == pytest.approx(loss["plain"], rel=1e-4)
    assert loss["half"] == pytest.approx(loss["plain"], rel=0.05) and loss["half"] != loss["plain"]


def test_a_cap_on_regions_equals_a_store_with_fewer(train, uniter, scenes, tmp_path):
    train("vqa", tmp_path)
    store, rows = mu.RegionStore(scenes.store), read_lines(scenes.table("vqa"))[:20]
    fewer = {row["image"]: store[row["image"]] for row in rows}
    fewer = {key: mu.Regions(photo.features[:2], photo.boxes[:2], photo.size) for key, photo in fewer.items()}
    command = ("predict", tmp_path, "--data", write_lines(tmp_path / "t.jsonl", rows), "--regions", scenes.store)
    assert uniter(*command, "--max-regions", 2) == mu.predict(tmp_path, rows, regions=fewer) != uniter(*command)
    assert uniter(*command, "--max-regions", 99) == uniter(*command) != uniter(*command, "--bf16")
    assert "at least 1" in uniter(*command, "--max-regions", 0, fails=True)


def test_a_shortlists_best_state_goes_by_the_joint_score_and_is_reported_as_evaluate_does(train, scenes, tmp_path):
    rows = read_lines(scenes.table("retrieval"))[::8]
    options = {"train": rows, "train_split": None, "linear_steps": 2, "metric_for_best_model": "mean_recall"}
    result = train("retrieval", tmp_path, **options, save_strategy="best")
    assert result["mean_recall"] == mu.evaluate_model(tmp_path, rows, regions=scenes.store)["mean_recall"]
    assert "eval_joint_mean_recall" in (tmp_path / "trainer_state.json").read_text()
    assert "joint_mean_recall" not in result and (tmp_path / "checkpoint-1").exists()
