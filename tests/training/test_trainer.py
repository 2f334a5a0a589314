"""`UniterTrainer` in the programs that users write for `Trainer`."""

import multiprocessing
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from support import read_lines
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments
from transformers.trainer_utils import PredictionOutput

import modeling_uniter as mu
from modeling_uniter.runtime.errors import UserError
from modeling_uniter.tasks.registry import TASKS

QUICK = {"max_steps": 4, "save_strategy": "no", "disable_tqdm": True, "learning_rate": 1e-3}


@pytest.fixture(scope="module")
def shop(scenes):
    """The same rows as `Examples` and as a `Dataset`, and a function that makes one starting model."""
    rows, store = read_lines(scenes.table("classification"))[:24], mu.RegionStore(scenes.store)
    examples = mu.load_examples("classification", rows, store)

    def model_init():
        torch.manual_seed(0)
        plain = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "balance": 0}
        return mu.start_model(examples, scenes.bert, **plain)[0]

    model, processor = mu.start_model(examples, scenes.bert)
    labels = [model.config.label2id[row["label"]] for row in rows]

    def processed(row):
        return dict(processor(text=row["text"], regions=store[row["image"]], return_tensors=None))

    plain = datasets.Dataset.from_list([{"image": row["image"], "text": row["text"]} for row in rows])
    dataset = plain.map(processed, remove_columns=plain.column_names).add_column("labels", labels)
    return SimpleNamespace(
        examples=examples, dataset=dataset, model_init=model_init, processor=processor, labels=labels
    )


@pytest.fixture(params=["examples", "dataset"])
def data(request, shop):
    return getattr(shop, request.param)


def share_right(prediction):
    return {"right": (prediction.predictions.argmax(1) == prediction.label_ids).mean()}


def test_on_a_dataset_it_trains_as_trainer_does(shop, tmp_path):
    trained = []
    for kind in (Trainer, mu.UniterTrainer):
        args = TrainingArguments(tmp_path / kind.__name__, **QUICK, gradient_accumulation_steps=2)
        collator = mu.UniterDataCollator(shop.processor)
        trainer = kind(shop.model_init(), args, collator, shop.dataset, shop.dataset, compute_metrics=share_right)
        loss = trainer.train().training_loss
        trained.append([trainer.model.state_dict(), loss, trainer.evaluate()["eval_loss"]])
    assert_close(*trained, atol=1e-6, rtol=1e-5)
    trainer.save_model()
    assert "`right`" in (tmp_path / "UniterTrainer" / "README.md").read_text() and mu.load_model(args.output_dir)


def test_it_evaluates_and_predicts_as_a_trainer(shop, data, tmp_path):
    args = TrainingArguments(tmp_path, per_device_eval_batch_size=6)
    trainer = mu.UniterTrainer(shop.model_init(), args, None, None, data, shop.processor, compute_metrics=share_right)
    output, metrics = trainer.predict(data), trainer.evaluate()
    assert isinstance(output, PredictionOutput) and output.label_ids.tolist() == shop.labels
    loss = cross_entropy(torch.tensor(output.predictions), torch.tensor(shop.labels)).item()
    assert metrics["eval_loss"] == output.metrics["test_loss"] == pytest.approx(loss, abs=1e-5)
    assert metrics["eval_right"] == np.mean(output.predictions.argmax(1) == shop.labels)


@pytest.mark.parametrize("task", TASKS)
def test_every_task_has_a_loss_and_a_prediction_for_each_row(scenes, tmp_path, task):
    examples = mu.load_examples(task, read_lines(scenes.table(task))[:9], scenes.store)
    model, processor = mu.start_model(examples, scenes.bert)
    trainer = mu.UniterTrainer(
        model, mu.UniterTrainingArguments(tmp_path, eval_batch_tokens=60), processing_class=processor
    )
    output = trainer.predict(examples)
    assert len(output.predictions) == 9 and np.isfinite(output.metrics["test_loss"])
    assert trainer.evaluate(examples)["eval_loss"] == output.metrics["test_loss"]


def test_a_users_loss_replaces_the_heads(shop, data, tmp_path):
    def doubled(outputs, labels, num_items_in_batch):
        return 2 * cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch

    losses = []
    for loss in (None, doubled):
        args = TrainingArguments(tmp_path, **QUICK | {"max_steps": 1}, gradient_accumulation_steps=2)
        trainer = mu.UniterTrainer(shop.model_init(), args, None, data, None, shop.processor, compute_loss_func=loss)
        losses.append(trainer.train().training_loss)
    assert losses[1] == pytest.approx(2 * losses[0], rel=1e-5)


def test_early_stopping_ends_with_the_best_state_and_deletes_no_other_folder(shop, data, tmp_path):
    (tmp_path / "checkpoint-900").mkdir()
    schedule = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 20, "max_steps": -1}
    best = {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 1}  # the loss only falls
    args = TrainingArguments(tmp_path, **QUICK | schedule | best)
    stopping = [EarlyStoppingCallback(1)]
    trainer = mu.UniterTrainer(
        shop.model_init(), args, None, data, data, shop.processor, callbacks=stopping, allow_overlap=True
    )
    assert trainer.train().global_step == 6 and args.max_steps == -1
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-900"]


def test_the_best_weights_go_by_one_of_several_datasets(shop, tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "second_loss"}
    args, sets = TrainingArguments(tmp_path, **QUICK, **best), {"first": shop.dataset, "second": shop.dataset}
    trainer = mu.UniterTrainer(shop.model_init(), args, None, shop.dataset, sets, shop.processor, keep_best=True)
    trainer.train()
    assert trainer.state.best_global_step == 4
    assert trainer.evaluate()["eval_second_loss"] == pytest.approx(trainer.state.best_metric)


def test_a_search_trains_a_new_model_for_each_trial(shop, data, tmp_path):
    optuna = pytest.importorskip("optuna")
    grid = {"learning_rate": [1e-9, 1e-3], "num_train_epochs": [2]}
    args = TrainingArguments(tmp_path, save_strategy="epoch", save_total_limit=1, disable_tqdm=True)
    trainer = mu.UniterTrainer(
        None, args, None, data, data, shop.processor, model_init=shop.model_init, allow_overlap=True
    )
    best = trainer.hyperparameter_search(
        lambda trial: {name: trial.suggest_categorical(name, values) for name, values in grid.items()},
        lambda metrics: metrics["eval_loss"],
        n_trials=2,
        sampler=optuna.samplers.GridSampler(grid),
    )
    assert best.hyperparameters["learning_rate"] == 1e-3
    assert len(list(tmp_path.glob("run-[01]/checkpoint-6/model.safetensors"))) == 2


def test_a_dataset_takes_our_batch_size_and_a_teacher(shop, tmp_path):
    args = mu.UniterTrainingArguments(
        tmp_path, **QUICK | {"max_steps": 1}, batch_size=6, micro_batches=2, teacher_weight=1
    )
    teacher = (shop.model_init(), shop.processor)
    trainer = mu.UniterTrainer(shop.model_init(), args, None, shop.dataset, None, shop.processor, teacher=teacher)
    assert len(next(iter(trainer.get_train_dataloader()))["labels"]) == 3
    assert trainer.train().training_loss == pytest.approx(0, abs=1e-6)
    args = mu.UniterTrainingArguments(tmp_path, batch_tokens=100)
    with pytest.raises(UserError, match="load_examples"):
        mu.UniterTrainer(shop.model_init(), args, None, shop.dataset, None, shop.processor)


def test_loader_workers_start_as_asked(shop, tmp_path):
    args = TrainingArguments(tmp_path, dataloader_num_workers=1, dataloader_multiprocessing_context="spawn")
    trainer = mu.UniterTrainer(shop.model_init(), args, None, shop.examples, None, shop.processor)
    assert trainer.get_train_dataloader().multiprocessing_context is multiprocessing.get_context("spawn")


def test_pefts_own_adapter_trains_saves_and_loads(shop, tmp_path):
    model = get_peft_model(shop.model_init(), LoraConfig(task_type="SEQ_CLS", target_modules=["query"]))
    args = TrainingArguments(tmp_path, **QUICK | {"save_strategy": "steps"})
    trainer = mu.UniterTrainer(model, args, None, shop.dataset, None, shop.processor)
    trainer.train()
    trainer.save_model()
    again = mu.UniterTrainer(
        PeftModel.from_pretrained(shop.model_init(), tmp_path), args, processing_class=shop.processor
    )
    assert_close(again.predict(shop.dataset).predictions, trainer.predict(shop.dataset).predictions)
