"""The original release's outputs, losses and gradient norms on tiny random models."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from support import read_json, shared

import modeling_uniter as mu

close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)
SAME_NAMES = ("input_ids", "token_type_ids", "region_features", "region_positions", "region_mask", "region_type_ids")


def load(folder, prefix="", file="checkpoint.pt"):
    path = shared(f"reference/parity/{folder}")
    tensors = load_file(path / "case.safetensors")
    case = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
    inputs = {name: case[name] for name in SAME_NAMES} | {"attention_mask": case["text_mask"]}
    if "region_masked" in case:
        inputs["masked_regions"] = case["region_masked"]
    model = mu.load_original_checkpoint(path / file, path / "config.json")
    encoded = model.uniter(**inputs, output_hidden_states=True)
    close(encoded.hidden_states[0], torch.cat([case["text_embeddings"], case["region_embeddings"]], dim=1))
    close(encoded.text_hidden_state, case["text_hidden"])
    close(encoded.region_hidden_state, case["region_hidden"])
    close(encoded.pooler_output, case["pooled"])
    return model, inputs, case


def check_loss(model, loss, case, prefix=""):
    close(loss, case[f"{prefix}loss"].reshape(()))
    model.zero_grad()
    loss.backward(retain_graph=True)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    start = f"{prefix}grad_norm."
    expected = {name.removeprefix(start): norm for name, norm in case.items() if name.startswith(start)}
    assert len(expected) >= 4
    for name, norm in expected.items():
        gradient = parameters[name].grad
        close(torch.zeros(()) if gradient is None else gradient.norm(), norm.reshape(()), msg=name)


@pytest.mark.parametrize("objective", ["mlm", "mrfr", "mrc", "mrc_kl"])
@pytest.mark.parametrize(
    ("folder", "file"),
    [("pretraining", "checkpoint.pt"), ("pretraining", "checkpoint-fp16.pt"), ("vcr_pretraining", "checkpoint.pt")],
)
def test_masked_objectives(folder, file, objective):
    model, inputs, case = load(folder, f"{objective}.", file)
    assert type(model) is mu.UniterForPreTraining
    output = model(
        **inputs, objective=objective, labels=case.get("labels"), region_labels=case.get("region_soft_labels")
    )
    close(output.logits, case["logits"])
    check_loss(model, output.loss, case)


def test_matching_and_alignment():
    model, inputs, case = load("pretraining", "itm.")
    check_loss(model, model(**inputs, labels=case["labels"], objective="itm").loss, case, "with_ot.")
    encoded = model.uniter(**inputs)
    alignment = mu.word_region_alignment(
        encoded.text_hidden_state, encoded.region_hidden_state, case["text_mask"], case["region_mask"]
    )
    for name in alignment._fields:
        close(getattr(alignment, name), case[f"ot_{name}"])
    check_loss(model, (alignment.distance * (2 * case["labels"] - 1)).mean(), case, "ot_only.")
    model.config.wra_weight = 0
    output = model(**inputs, labels=case["labels"], objective="itm")
    close(output.logits, case["logits"])
    check_loss(model, output.loss, case)


def test_one_modality_and_zero_shot_scores(tmp_path):
    model, inputs, case = load("pretraining", "itm.")
    for side, wanted in (("text", False), ("region", True)):
        alone = {name: value for name, value in inputs.items() if ("region" in name) == wanted}
        close(model.uniter(**alone).last_hidden_state, case[f"{side}_only_hidden"])
    model.save_pretrained(tmp_path)
    close(mu.UniterForImageTextRetrieval.from_pretrained(tmp_path)(**inputs).logits, case["zero_shot_retrieval_scores"])


def test_init_checkpoint_loads_its_text_weights():
    path = shared("reference/parity/pretraining")
    start, full = (mu.load_original_checkpoint(path / name) for name in ("checkpoint-bert-init.pt", "checkpoint.pt"))
    for name, weight in start.state_dict().items():
        if name.startswith(("uniter.embeddings", "uniter.encoder", "uniter.pooler", "cls.")):
            assert torch.equal(weight, full.state_dict()[name]), name


@pytest.mark.parametrize(
    ("folder", "kind", "labels"),
    [
        ("vqa", mu.UniterForVisualQuestionAnswering, "targets"),
        ("ve", mu.UniterForVisualEntailment, "labels"),
        ("referring", mu.UniterForReferringExpression, "labels"),
        ("referring_mlp2", mu.UniterForReferringExpression, "labels"),
    ],
)
def test_single_row_heads(folder, kind, labels):
    model, inputs, case = load(folder)
    assert type(model) is kind
    output = model(**inputs, labels=case[labels])
    close(output.logits, case["logits"])
    check_loss(model, output.loss, case)
    if kind is mu.UniterForReferringExpression:
        model.config.referring_loss, model.config.hard_ratio = "rank", 1
        check_loss(model, model(**inputs, labels=case["labels"]).loss, case, "rank.")


@pytest.mark.parametrize("stage", ["qa", "qar"])
def test_vcr(stage):
    model, inputs, case = load("vcr", f"{stage}.")
    inputs = {name: value[::4] if "region" in name else value.unflatten(0, (-1, 4)) for name, value in inputs.items()}
    output = model(**inputs, labels=case["labels"])
    close(output.logits, case["choice_scores"])
    check_loss(model, output.loss, case)


@pytest.mark.parametrize("head", ["triplet", "pair", "pair-biattn"])
def test_nlvr2(head):
    model, inputs, case = load(f"nlvr2_{head.replace('-', '_')}")
    assert model.config.reasoning_head == head
    types = inputs.pop("region_type_ids")
    if head == "triplet":
        inputs = {name: value.repeat_interleave(2, dim=0) for name, value in inputs.items()}
        inputs["region_mask"] = torch.stack([types == 1, types == 2], dim=1).flatten(0, 1)
    inputs = {name: value.unflatten(0, (-1, 2)) if "region" in name else value[::2] for name, value in inputs.items()}
    output = model(**inputs, labels=case["labels"])
    close(output.logits, case["logits"])
    check_loss(model, output.loss, case)


def test_retrieval_ranking():
    model, inputs, case = load("retrieval", "rank.")
    output = model(**inputs, labels=(torch.arange(len(case["logits"])) % case["group_size"] == 0).long())
    close(output.logits, case["logits"])
    check_loss(model, output.loss, case)


@pytest.mark.parametrize("anchor", ["text", "image"])
def test_hard_negatives(anchor):
    model, inputs, case = load("retrieval", f"hard_from_{anchor}.")
    model.config.num_hard_negatives, model.config.attention_probs_dropout_prob = 3, 0.0
    for module in model.train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    labels = (torch.arange(8) == 0).long()
    output = model(**inputs, labels=labels)
    close(output.logits, case["logits"])
    assert sorted(model.hardest_rows(output.logits, labels)[1:].tolist()) == case["hard_indices"].tolist()
    check_loss(model, output.loss, case)


@pytest.mark.parametrize("size", ["base", "large"])
def test_parameter_counts(size):
    reference = read_json(shared("reference/parity/keys-base.json"))
    with torch.device("meta"):
        model = mu.UniterForPreTraining(mu.UniterConfig.from_preset(size))
    assert model.num_parameters() == reference["unique_parameters"][f"{size}_pretraining"]
    assert model.uniter.num_parameters() == reference["unique_parameters"][f"{size}_encoder"]
    if size == "base":
        assert {name: list(value.shape) for name, value in model.state_dict().items()} == reference["pretraining"]
