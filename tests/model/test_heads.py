"""What Transformers and PEFT expect of every head."""

import copy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from support import random_inputs, tiny_config
from torch import nn
from torch.testing import assert_close
from transformers.modeling_outputs import TokenClassifierOutput

import modeling_uniter as mu

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
FIXED = [mu.UniterForImageTextRetrieval, mu.UniterForReferringExpression, mu.UniterForVisualReasoning]
FIXED += [mu.UniterForVisualEntailment]
HEADS = [*FIXED, mu.UniterForVisualQuestionAnswering, mu.UniterForMultipleChoice, mu.UniterForSequenceClassification]


class Tagger(mu.UniterPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.uniter, self.tags = mu.UniterModel(self.config), nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def forward(self, labels=None, **inputs):
        logits = self.tags(self.uniter(**inputs).text_hidden_state)
        return TokenClassifierOutput(loss=nn.functional.cross_entropy(logits.mT, labels), logits=logits)


def batch_for(head):
    inputs, labels = random_inputs(), torch.tensor([1, 0, 0])
    if head in (mu.UniterForMultipleChoice, mu.UniterForVisualReasoning):
        doubled = [name for name in inputs if ("region" in name) == (head is mu.UniterForVisualReasoning)]
        inputs |= {name: torch.stack([inputs[name], inputs[name].roll(1, 0)], 1) for name in doubled}
    if head is mu.UniterForVisualQuestionAnswering:
        labels = torch.eye(2)[labels]
    return inputs | {"labels": inputs["attention_mask"] * 101 - 100 if head is Tagger else labels}


def disturb(model):
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.add_(0.1 * torch.randn_like(weight))


@pytest.fixture
def start(tmp_path):
    mu.UniterForPreTraining(tiny_config()).save_pretrained(tmp_path / "start")
    return tmp_path / "start"


@pytest.mark.parametrize("head", [*HEADS, mu.UniterForPreTraining, Tagger])
def test_every_weight_gets_the_gradient_that_ddp_waits_for(head):
    model, idle = head(tiny_config(**NO_DROPOUT)).train(), head(tiny_config(idle_gradients=False, **NO_DROPOUT)).train()
    idle.load_state_dict(model.state_dict())
    for one in (model, idle):
        one(**batch_for(head)).loss.backward()
    assert idle.uniter.img_embeddings.mask_embedding.weight.grad is None
    for weight, plain in zip(model.parameters(), idle.parameters(), strict=True):
        assert_close(weight.grad, torch.zeros_like(weight) if plain.grad is None else plain.grad)


def test_returned_states_and_attentions_are_on_the_way_to_the_logits():
    model, inputs = mu.UniterForSequenceClassification(tiny_config()).eval(), random_inputs()
    expected = model(**inputs).logits
    for kind in ("hidden_states", "attentions"):
        output = model(**inputs, **{f"output_{kind}": True})
        assert_close(output.logits, expected, **CLOSE)
        assert all(gradient.any() for gradient in torch.autograd.grad(output.logits.square().sum(), output[kind]))


@pytest.mark.parametrize("head", FIXED)
def test_a_fixed_head_takes_labels_that_are_given_and_none_of_another_task(head, start, tmp_path):
    inputs, widths = batch_for(head), dict(zip(FIXED, (1, 6, 2, 3), strict=True))
    output = head.from_pretrained(start, num_labels=5)(**inputs)
    assert output.logits.shape[1] == 5 and output.loss > 0
    mu.UniterForVisualQuestionAnswering(tiny_config(num_labels=9)).save_pretrained(tmp_path / "vqa")
    head.from_pretrained(tmp_path / "vqa", ignore_mismatched_sizes=True).save_pretrained(tmp_path / "head")
    for folder in (start, tmp_path / "head"):
        assert head.from_pretrained(folder)(**inputs).logits.shape == (3, widths[head])


@pytest.mark.parametrize("head", [*HEADS, mu.UniterForPreTraining])
def test_label_smoothing_changes_the_loss_where_a_head_says_so_and_is_not_saved(head):
    model, inputs = head(tiny_config()).eval(), batch_for(head)
    plain = model(**inputs).loss
    model.config.label_smoothing = 0.2
    assert (model(**inputs).loss != plain) == model.smooths_labels
    assert model.stored_config().label_smoothing == 0


def test_a_users_own_head_loads_and_counts_its_terms(start):
    model, inputs = Tagger.from_pretrained(start, num_labels=4), batch_for(Tagger)
    assert model.new_weights == ["tags.bias", "tags.weight"] and model.count_loss_terms(inputs) == 5 + 2 + 7
    assert_close(model.uniter.state_dict(), mu.UniterModel.from_pretrained(start).state_dict())


@pytest.mark.parametrize("targets", [["query", "value"], "all-linear"])
@pytest.mark.parametrize("head", HEADS)
def test_peft_trains_and_saves_a_new_head(head, targets, start, tmp_path):
    inputs, base = batch_for(head), head.from_pretrained(start)
    new = list(base.new_weights)
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", target_modules=targets, r=2)).eval()
    trained = [name.replace(".modules_to_save.default", "") for name, w in base.named_parameters() if w.requires_grad]
    assert new and set(new) <= set(trained)
    disturb(model)
    expected = model(**inputs).logits
    model.save_pretrained(tmp_path)
    again = PeftModel.from_pretrained(head.from_pretrained(start), tmp_path)
    assert_close(again(**inputs).logits, expected)
    assert_close(again.merge_and_unload()(**inputs).logits, expected, **CLOSE)


def test_merging_an_adapted_region_projection_keeps_the_tied_heads_results(start):
    model = get_peft_model(mu.UniterForPreTraining.from_pretrained(start), LoraConfig(target_modules="all-linear"))
    inputs = random_inputs() | {"objective": "mrfr", "masked_regions": torch.eye(3, 6).bool()}
    disturb(model.eval())
    assert_close(copy.deepcopy(model).merge_and_unload()(**inputs).logits, model(**inputs).logits, **CLOSE)


def test_scores_stay_float32_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        for head in (mu.UniterForImageTextRetrieval, mu.UniterForPreTraining):
            assert head(tiny_config())(**random_inputs()).logits.dtype == torch.float32
