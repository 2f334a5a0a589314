"""Python and the command fit the same model, and no photo is lost to training."""

from collections import Counter

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, read_json, read_lines
from torch.testing import assert_close
from transformers import TrainerState, set_seed

import modeling_uniter as mu
from modeling_uniter.fitting.fitters import Fitting
from modeling_uniter.fitting.set_aside import photos_to_set_aside


@pytest.fixture
def rows(scenes):
    return [{"image": row["image"], "text": row["text"]} for row in read_lines(scenes.table("retrieval"))[:40]]


def test_python_and_the_command_give_the_same_model(rows, scenes, tmp_path):
    settings, run = {"linear_steps": 5, "hard_negative_rate": 0.5}, {"max_steps": 4, "batch_size": 4}
    recipe = {"extends": None, "save_strategy": "no", **run, **settings}
    data = {"regions": scenes.store, "model": scenes.bert, "recipe": recipe}
    result = mu.train_model("retrieval", rows, output_dir=tmp_path / "command", **data)

    examples, arguments = mu.load_examples("retrieval", rows, scenes.store), mu.UniterTrainingArguments(tmp_path, **run)
    set_seed(arguments.seed)
    model, processor = mu.start_model(examples, scenes.bert, **settings)
    collator = mu.get_collator("retrieval", processor, model.config, **settings)
    mu.UniterTrainer(model, arguments, collator, examples, None, processor).train()
    assert_close(model.state_dict(), load_file(tmp_path / "command" / "model.safetensors"))
    assert model.config.additions == read_json(tmp_path / "command" / "config.json")["additions"]
    assert model.config.additions["score_weights"]["rerank"] == result["rerank_weight"]


def test_a_start_with_a_linear_path_keeps_it_unless_told_not_to(searchable, scenes):
    examples = mu.load_examples("retrieval", read_lines(scenes.table("retrieval"))[:8], scenes.store)
    assert mu.start_model(examples, searchable)[0].config.additions.keys() == {"linear_path"}
    assert mu.start_model(examples, searchable, linear_steps=0)[0].config.additions == {}


def test_photos_set_aside_are_trained_on_but_only_once_they_are_weighed(rows, train, scenes, tmp_path, monkeypatch):
    seen, weighed_after = [], []
    collate, after_update = mu.RetrievalCollator.collate, Fitting.after_update

    def watched_collate(collator, examples, batch, objective):
        seen.append(examples.values("image", batch.indices))
        return collate(collator, examples, batch, objective)

    def watched_update(fitting, whole_model, state):
        after_update(fitting, lambda: weighed_after.append(state.global_step) or whole_model(), state)

    monkeypatch.setattr(mu.RetrievalCollator, "collate", watched_collate)
    monkeypatch.setattr(Fitting, "after_update", watched_update)
    train("retrieval", tmp_path, train=rows, train_split=None, linear_steps=2, max_steps=10)
    aside, (step,) = set(photos_to_set_aside(mu.load_examples("retrieval", rows, scenes.store))), weighed_after
    assert len(aside) == 8 and not aside.intersection(key for batch in seen[:step] for key in batch)
    assert Counter(key for batch in seen for key in batch) == {row["image"]: 2 for row in rows}


def test_the_weights_reach_the_model_through_a_saved_state_and_are_those_of_the_state_kept(rows, scenes, tmp_path):
    examples = mu.load_examples("retrieval", rows, scenes.store)
    model, processor = mu.start_model(examples, scenes.bert, linear_steps=2)
    fitting = Fitting(model, mu.get_collator("retrieval", processor, model.config), [examples], ["retrieval"])
    state = TrainerState(global_step=fitting.joins_at(100), max_steps=100)
    fitting.after_update(lambda: model, state)
    assert state.global_step == 60 and "score_weights" not in model.config.additions
    state.log_history[0]["weighed_rerank_weight"] = 123
    state.save_to_json(tmp_path / "state.json")
    resumed = TrainerState.load_from_json(tmp_path / "state.json")
    fitting.after_update(pytest.fail, resumed)
    assert fitting.after_training(model, resumed, 100)["rerank_weight"] == 123
    assert model.config.additions["score_weights"]["rerank"] == 123
    assert fitting.after_training(model, resumed, 30)["rerank_weight"] != 123


def test_the_head_trains_without_the_matcher_only_while_a_run_lasts():
    stored = ROOT / "tests/formats/v1"
    examples = mu.load_examples("vqa", stored / "questions.jsonl", stored / "store")
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model, processor = mu.start_model(examples, stored / "vqa", **still)
    collator = mu.get_collator("vqa", processor, model.config)
    inputs = collator.inputs(examples, torch.arange(8).numpy())
    whole = model.eval()(**inputs).logits
    fitting = Fitting(model, collator, [examples], ["vqa"])
    assert not torch.allclose(model.train()(**inputs).logits, whole, atol=1e-2)
    assert_close(model.eval()(**inputs).logits, whole)
    fitting.after_training(model)
    assert_close(model.train()(**inputs).logits, whole)
