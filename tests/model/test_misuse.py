"""A model gives the right result with other libraries' tools, or says by name what it cannot take."""

import pytest
import torch
from support import aligned_inputs, aligned_model, random_inputs, tiny_config
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

import modeling_uniter as mu

HEADS = [getattr(mu, name) for name in mu.__all__ if name.startswith("UniterFor")]
TEXT = ("input_ids", "attention_mask", "token_type_ids")
REGIONS = ("region_features", "region_positions", "region_mask")


def batch_for(head):
    """Padded as the processor pads."""
    inputs = random_inputs() | {"token_type_ids": torch.zeros(3, 7, dtype=torch.long)}
    inputs["input_ids"] *= inputs["attention_mask"]
    inputs["region_positions"] *= inputs["region_mask"][..., None]
    doubled = {mu.UniterForMultipleChoice: TEXT, mu.UniterForVisualReasoning: REGIONS}.get(head, ())
    return inputs | {name: torch.stack([inputs[name], inputs[name].roll(1, 0)], 1) for name in doubled}


@pytest.mark.parametrize("head", HEADS)
def test_a_trained_head_names_the_input_that_is_left_out(head):
    model, inputs = head(tiny_config(task=head.tasks[0], training_inputs={"text": "all"})).eval(), batch_for(head)
    left_out = [TEXT, REGIONS, ["attention_mask"], ["region_mask"]]
    for names in left_out + [["token_type_ids"]] * (head is mu.UniterForMultipleChoice):
        with pytest.raises(ValueError, match=names[0]):
            model(**{name: value for name, value in inputs.items() if name not in names})
    assert model(**inputs).logits.isfinite().all()


def test_a_new_head_is_fed_as_its_user_likes(tmp_path):
    mu.UniterForPreTraining(tiny_config(task="pretrain", training_inputs={"text": "all"})).save_pretrained(
        tmp_path / "a"
    )
    model = mu.UniterForSequenceClassification.from_pretrained(tmp_path / "a")
    photos = {name: value for name, value in random_inputs().items() if name in REGIONS}
    model.save_pretrained(tmp_path / "b")
    assert_close(type(model).from_pretrained(tmp_path / "b")(**photos).logits, model(**photos).logits)


def test_a_users_head_need_not_pass_on_the_dual_encoders_inputs():
    class Own(mu.UniterPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.uniter = mu.UniterModel(self.config)
            self.post_init()

        def forward(self, input_ids, attention_mask, region_features, region_positions, region_mask):
            return self.uniter(input_ids, attention_mask, None, region_features, region_positions, region_mask)

    own, zeros = aligned_model(Own), {name: 0 * value for name, value in aligned_inputs().items()}
    assert_close(own(**random_inputs()).pooler_output, own.uniter(**zeros | random_inputs()).pooler_output)
    with pytest.raises(ValueError, match="`text_features` and `region_classes`"):
        aligned_model(mu.UniterModel)(**random_inputs())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("head", [mu.UniterModel, *HEADS])
def test_tracing_is_refused(head):
    model = head(tiny_config(return_dict=False)).eval().requires_grad_(False)
    inputs = batch_for(head)
    with pytest.raises(ValueError, match=r"torch\.jit\.trace.*uniter export"):
        torch.jit.trace(lambda *values: model(**dict(zip(inputs, values, strict=True)))[0], tuple(inputs.values()))


CLASSES = torch.tensor([1, 0, 0])
SMOOTHED = [(head, {}, CLASSES) for head in HEADS if head is not mu.UniterForVisualQuestionAnswering] + [
    (mu.UniterForVisualQuestionAnswering, {"num_labels": 3}, torch.eye(3)),
    (mu.UniterForVisualQuestionAnswering, {"num_labels": 3}, torch.eye(3).long()),
    (mu.UniterForSequenceClassification, {"num_labels": 3}, torch.eye(3).long()),
    (mu.UniterForSequenceClassification, {"num_labels": 1}, torch.tensor([0.5, 2, 1])),
]


@pytest.mark.parametrize(("head", "fields", "labels"), SMOOTHED)
def test_the_stock_trainer_smooths_the_heads_own_loss_or_is_refused(head, fields, labels, tmp_path):
    model, inputs = head(tiny_config(**fields, label_smoothing=0.1)).eval(), batch_for(head) | {"labels": labels}
    trainer = Trainer(model, TrainingArguments(tmp_path, label_smoothing_factor=0.1, use_cpu=True, report_to=[]))
    own = model(**inputs).loss
    if head in (mu.UniterForSequenceClassification, mu.UniterForVisualReasoning) and not fields:
        assert_close(trainer.compute_loss(model, inputs), own)
    else:
        with pytest.raises(ValueError, match="label_smoothing_factor"):
            trainer.compute_loss(model, inputs)
