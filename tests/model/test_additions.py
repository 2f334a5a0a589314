"""How additions are mounted, loaded, saved and left behind."""

import json

import pytest
from support import ROOT, random_inputs, read_json, tiny_config
from torch.testing import assert_close

import modeling_uniter as mu

FROZEN = ("sentences.", "linear_path.", "matcher.")
FORMATS = ROOT / "tests" / "formats"


@pytest.fixture
def vqa(tmp_path):
    """A VQA checkpoint with every addition, and no dropout."""
    config = tiny_config(num_labels=4, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    config.additions = {"linear_path": {"classes": 0}, "matcher": {"answers": config.labels_checksum}, "shortcut": {}}
    mu.UniterForVisualQuestionAnswering(config).save_pretrained(tmp_path / "vqa")
    return tmp_path / "vqa"


def parts(model):
    return {name for name, _ in model.named_children()} - {"uniter"}


def test_a_checkpoint_answers_alike_in_both_modes_and_its_frozen_weights_stay_frozen(vqa):
    model, inputs = mu.UniterForVisualQuestionAnswering.from_pretrained(vqa), random_inputs()
    assert parts(model) == {"vqa_output", "shortcut", "sentences", "linear_path", "matcher"}
    assert_close(model.train()(**inputs).logits, model.eval()(**inputs).logits)
    model.resize_token_embeddings(130, mean_resizing=False)
    assert model.sentences.embeddings.word_embeddings.num_embeddings == 130
    assert all(weight.requires_grad != name.startswith(FROZEN) for name, weight in model.named_parameters())


@pytest.mark.parametrize("count", [4, 7])
def test_other_answers_leave_the_matcher_behind(vqa, count, tmp_path):
    names = dict(enumerate("abcdefg"[:count]))
    model = mu.UniterForVisualQuestionAnswering.from_pretrained(vqa, id2label=names, ignore_mismatched_sizes=True)
    assert parts(model) == {"vqa_output", "shortcut"}
    model.save_pretrained(tmp_path)
    assert read_json(tmp_path / "config.json")["additions"] == {"shortcut": {}}


def test_answers_renamed_on_a_loaded_model_keep_its_logits(vqa, tmp_path):
    model, inputs = mu.UniterForVisualQuestionAnswering.from_pretrained(vqa), random_inputs()
    model.config.id2label = dict(enumerate("abcd"))
    model.save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path)(**inputs).logits, model(**inputs).logits)


def test_another_head_takes_only_what_suits_it(vqa):
    entailment = mu.UniterForVisualEntailment.from_pretrained(vqa, ignore_mismatched_sizes=True)
    assert parts(entailment) == {"vqa_output"} and entailment.stored_config().additions == {}
    assert {"sentences", "linear_path"} < parts(mu.UniterForImageTextRetrieval.from_pretrained(vqa))


def test_saving_the_encoder_leaves_its_head_as_it_was(vqa, tmp_path):
    model = mu.UniterForVisualQuestionAnswering.from_pretrained(vqa)
    before = model.config.to_dict()
    model.uniter.save_pretrained(tmp_path)
    stored = read_json(tmp_path / "config.json")
    assert model.config.to_dict() == before
    assert (stored["additions"], stored["task"], stored["architectures"]) == ({}, None, ["UniterModel"])


def test_the_flat_fields_of_format_1_become_entries():
    stored = read_json(FORMATS / "v1/vqa/config.json")
    config = mu.UniterConfig.from_dict(stored | {"linear_classes": 3, "rerank_weight": 0.5})
    assert config.additions == {
        "linear_path": {"classes": 3},
        "score_weights": {"encoder": 0, "rerank": 0.5},
        "matcher": {"answers": config.labels_checksum},
        "shortcut": {},
    }
    saved = json.loads(config.to_json_string())
    assert saved["format_version"] == 3 and not {"linear_path", "answer_matcher", "vqa_shortcut"} & saved.keys()
    assert not mu.UniterConfig.from_dict(stored | {"task": "retrieval"}).has_labels  # they were its start's


def test_both_formats_give_the_same_model():
    """The second has the weights of the first, and so only a config."""
    first, second = (
        mu.UniterForVisualQuestionAnswering.from_pretrained(
            FORMATS / "v1/vqa", config=mu.UniterConfig.from_pretrained(FORMATS / version / "vqa")
        )
        for version in ("v1", "v2")
    )
    assert_close(first.state_dict(), second.state_dict())
    assert not second.new_weights and "matcher" in parts(second)
