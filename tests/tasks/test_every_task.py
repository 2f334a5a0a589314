"""What every entry of the registry must do."""

import math

import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel
from support import read_lines, write_lines
from torch.testing import assert_close

import modeling_uniter as mu
from modeling_uniter.tasks.registry import TASKS
from modeling_uniter.training.arguments import ARGUMENT_TYPES, checked_options

every_task = pytest.mark.parametrize("task", TASKS)
# The metric, the updates, the least score with the right photos, and the most with shuffled ones.
LEARNING = {
    "pretrain": ("itm_accuracy", 80, 80, 60),
    "retrieval": ("image_r10", 40, 80, 30),
    "vqa": ("accuracy", 300, 80, 35),
    "entailment": ("accuracy", 450, 90, 76),  # the text alone gives 67
    "nlvr2": ("accuracy", 300, 80, 62),
    "multiple-choice": ("accuracy", 200, 80, 45),
    "vcr": ("q_ar", 200, 70, 20),
    "vcr-pretrain": ("mlm_accuracy", 600, 85, 70),
    "referring": ("accuracy", 60, 85, 45),
    "classification": ("accuracy", 600, 75, 45),
    "foils": ("accuracy", 150, 85, 65),
}
STEADY = {
    "learning_rate": 2e-3,
    "head_lr_multiplier": 1,
}  # at ten times this rate, the choice head fails under some seeds
OPTIONS = {
    "pretrain": {"objectives": "itm", "hard_negative_rate": 0},
    "entailment": {"batch_size": 64, "head_lr_multiplier": 1},
    "multiple-choice": STEADY,
    "vcr": STEADY,
    "vcr-pretrain": STEADY | {"objectives": "mlm", "word_mask_rate": 0.3},
    "classification": {"learning_rate": 2e-3},
}


def few_rows(scenes, task, count=6):
    return read_lines(scenes.table(task))[::7][:count]


def logits(model, processor, examples, indices):
    with torch.no_grad():
        collator = mu.get_collator(examples.task, processor, model.config)
        return model.eval()(**collator.inputs(examples, np.array(indices))).logits


@every_task
def test_learns_the_scenes_from_the_photos(task, train, pretrained, scenes, tmp_path):
    metric, steps, least, most = LEARNING[task]
    rows = [row for row in read_lines(scenes.table(task)) if row["split"] == "train"]
    quick = {"max_steps": steps, "batch_size": 32, "learning_rate": 1e-3, "hidden_dropout_prob": 0}
    train(task, tmp_path, train=rows, model=pretrained, **(quick | OPTIONS.get(task, {})))
    right, shuffled = (
        mu.evaluate_model(
            tmp_path, scenes.table(task), regions=scenes.store, split="validation", shuffle_images=shuffle
        )
        for shuffle in (False, True)
    )
    assert right[metric] >= least and shuffled[metric] <= most


@every_task
def test_trains_saves_loads_and_predicts(task, uniter, scenes, tmp_path):
    table = write_lines(tmp_path / "table.jsonl", read_lines(scenes.table(task))[:96])
    options = ["--model", scenes.bert, "--max-steps", 2, "--batch-size", 4, "--validation-fraction", 0.1]
    options += ["--linear-steps", 2] * ("linear_steps" in TASKS[task].settings)
    trained = uniter("train", task, "--train", table, "--regions", scenes.store, *options, "--output-dir", tmp_path)
    assert trained["steps"] == 2 and (tmp_path / "checkpoint-2").is_dir()

    kind = TASKS[task].model_class
    auto = getattr(transformers, kind._auto_class).from_pretrained(tmp_path)
    model, processor = mu.load_model(tmp_path)
    assert type(auto) is kind and auto.task == task
    assert type(transformers.AutoModel.from_pretrained(tmp_path)) is mu.UniterModel
    rows = few_rows(scenes, task)
    examples = mu.load_examples(task, rows, scenes.store)
    assert_close(logits(auto, processor, examples, range(6)), logits(model, processor, examples, range(6)))

    targets = [] if task == "vcr-pretrain" else [column.name for column in TASKS[task].columns if column.target]
    bare = [
        {name: cell for name, cell in row.items() if name not in targets} | {"id": f"q-{n}"}
        for n, row in enumerate(rows)
    ]
    records = mu.predict(tmp_path, bare, regions=scenes.store, output=tmp_path / "out")
    assert [record["id"] for record in records] == [f"q-{n}" for n in range(6)] and "q-5" in (
        tmp_path / "out"
    ).read_text()
    assert mu.predict(tmp_path, bare, images=scenes.photos) == records


@every_task
def test_logits_ignore_padding(task, scenes):
    rows = few_rows(scenes, task, 4)
    store = mu.RegionStore(scenes.store)
    for place, row in enumerate(rows):
        row["text"] += " red" * place
    regions = {key: store[key] for row in rows for key in row.get("images") or [row["image"]]}
    for place, (key, photo) in enumerate(regions.items()):
        regions[key] = mu.Regions(photo.features[place % 4 :], photo.boxes[place % 4 :], photo.size)
    examples = mu.load_examples(task, rows, regions)
    model, processor = mu.start_model(examples, scenes.bert)
    together = logits(model, processor, examples, range(4))
    for index in range(4):
        alone = logits(model, processor, examples, [index])[0]
        assert_close(together[index, : len(alone)], alone, atol=1e-5, rtol=1e-4)


@every_task
def test_word_vectors_stand_in_for_ids(task, scenes):
    examples = mu.load_examples(task, few_rows(scenes, task), scenes.store)
    model, processor = mu.start_model(examples, scenes.bert)
    batch = mu.get_collator(task, processor, model.config)(examples[:3])
    expected = model.eval()(**batch).loss
    vectors = model.get_input_embeddings()(batch.pop("input_ids"))
    assert_close(model(**batch, inputs_embeds=vectors).loss, expected)


@every_task
def test_works_under_a_stock_trainer(task, scenes, tmp_path):
    examples = mu.load_examples(task, few_rows(scenes, task), scenes.store)
    model, processor = mu.start_model(examples, scenes.bert)
    before = model.uniter.img_embeddings.img_linear.weight.clone()
    arguments = transformers.TrainingArguments(tmp_path, max_steps=3, save_strategy="no", dataloader_pin_memory=False)
    trainer = transformers.Trainer(model, arguments, mu.get_collator(task, processor, model.config), examples, examples)
    assert math.isfinite(trainer.train().training_loss) and math.isfinite(trainer.evaluate()["eval_loss"])
    assert not torch.equal(model.uniter.img_embeddings.img_linear.weight.cpu(), before)


@every_task
@pytest.mark.parametrize("start", ["text model", "pre-trained"])
def test_lora(task, start, scenes, pretrained, tmp_path):
    base = scenes.bert if start == "text model" else pretrained
    examples = mu.load_examples(task, few_rows(scenes, task), scenes.store)
    unmet_margin = {"margin": 1} if task == "retrieval" else {}  # or a good start has no loss to learn from
    model, processor = mu.start_model(examples, base, **unmet_margin)
    fresh = {name: value.clone() for name, value in model.named_parameters() if name in model.new_weights}
    adapted = mu.add_lora(model, rank=2)
    steps = 20 if "objectives" in TASKS[task].settings else 4  # each objective must be drawn
    arguments = mu.UniterTrainingArguments(
        tmp_path, max_steps=steps, learning_rate=2e-2, save_strategy="no", use_cpu=True
    )
    trainer = mu.UniterTrainer(adapted, arguments, train_dataset=examples, processing_class=processor)
    trainer.train()
    trainer.save_model()
    trained = logits(adapted, processor, examples, range(6))

    reloaded = PeftModel.from_pretrained(mu.start_model(examples, base)[0], tmp_path)
    assert torch.equal(logits(reloaded, processor, examples, range(6)), trained)
    for name, parameter in reloaded.named_parameters():
        if "lora_B" in name:
            parameter.data.zero_()
    assert not torch.allclose(logits(reloaded, processor, examples, range(6)), trained, atol=1e-4)

    merged, _ = mu.load_model(tmp_path)
    assert not (tmp_path / "model.safetensors").exists() and merged.config.tie_word_embeddings
    assert_close(logits(merged, processor, examples, range(6)), trained, atol=1e-4, rtol=1e-4)
    unchanged = [name for name, value in fresh.items() if torch.equal(merged.get_parameter(name), value)]
    # The scenes have no class probabilities, and some heads use neither the pooler, ITM nor the mask vector.
    idle = ("region_classifier", "uniter.pooler", "itm_output", "uniter.img_embeddings.mask_embedding")
    assert [name for name in unchanged if not name.startswith(idle) and "weight" in name] == []
    assert mu.evaluate_model(tmp_path, few_rows(scenes, task), regions=scenes.store)


@every_task
def test_recipes_hold_only_options_of_their_task(task, tmp_path):
    recipes = TASKS[task].recipes()
    assert {"laptop", "base", "large"} <= recipes.keys()
    for name, recipe in recipes.items():
        options = checked_options(recipe, name, task)
        mu.get_collator(task, None, None, **{key: value for key, value in options.items() if key not in ARGUMENT_TYPES})
        arguments = mu.UniterTrainingArguments(tmp_path, **{k: v for k, v in options.items() if k in ARGUMENT_TYPES})
        assert (arguments.batch_size or arguments.batch_tokens) and 0 < arguments.warmup_steps < 1
