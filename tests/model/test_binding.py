"""The binding of words to regions, and the dual encoder's scores, on tiny random models."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import CLASSES, aligned_inputs, aligned_model
from torch.testing import assert_close

import modeling_uniter as mu
from modeling_uniter.model.binding import REGION_EVIDENCE, THING_SIZE, WORD_EVIDENCE, Scene, evidence
from modeling_uniter.model.shared_space import places_of
from modeling_uniter.tasks.recall import Reranking

HEADS = [mu.UniterForImageTextRetrieval, mu.UniterForPreTraining, mu.UniterForReferringExpression]
HEADS += [mu.UniterForVisualQuestionAnswering, mu.UniterForSequenceClassification]
lengths = st.lists(st.tuples(st.integers(1, 9), st.integers(1, 6)), min_size=2, max_size=4)


def scene_of(things):
    """From each box's class and left edge."""
    positions = torch.tensor([[[left, 0.4, left + 0.2, 0.6, 0.2, 0.2, 0.04] for _, left in things]])
    classes, seen = torch.eye(3)[[name for name, _ in things]][None], torch.ones(1, len(things), dtype=torch.bool)
    return Scene(seen, places_of(positions), classes, torch.zeros(1, len(things)), torch.zeros(1, 1))


def names_of(*words):
    return torch.tensor([[[float(word == name) for name in range(3)] for word in words]])


@pytest.mark.parametrize("head", HEADS)
@given(lengths)
def test_padding_and_batch_mates_change_nothing(head, sizes):
    torch.manual_seed(0)
    (words, regions), model = zip(*sizes, strict=True), aligned_model(head)
    inputs = aligned_inputs(words=words, regions=regions)
    for row, together in enumerate(model(**inputs).logits):
        kept = {name: regions[row] if "region" in name else words[row] for name in inputs} | {"text_features": None}
        (alone,) = model(**{name: values[row : row + 1, : kept[name]] for name, values in inputs.items()}).logits
        assert_close(together[: len(alone)], alone, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("head", HEADS)
def test_both_inputs_count_and_every_weight_that_trains_gets_a_gradient(head):
    model, inputs = aligned_model(head), aligned_inputs()
    logits = model(**inputs).logits
    for name in ("text_features", "region_classes"):
        assert not torch.allclose(model(**inputs | {name: 0 * inputs[name]}).logits, logits)
        with pytest.raises(ValueError, match=f"trained with `{name}`,"):
            model(**inputs | {name: None})
    labels = torch.tensor([[1.0, 0]] * 3) if head is mu.UniterForVisualQuestionAnswering else torch.tensor([1, 0, 0])
    model.train()(**inputs, labels=labels).loss.backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad)


def test_a_masked_region_shows_neither_its_looks_nor_its_class():
    model, inputs = aligned_model(mu.UniterModel), aligned_inputs()
    inputs["masked_regions"] = torch.arange(6).eq(0).expand(3, -1)
    before = model(**inputs).last_hidden_state
    inputs["region_features"][:, 0], inputs["region_classes"][:, 0] = 7, torch.eye(CLASSES)[2]
    assert_close(model(**inputs).last_hidden_state, before)


@given(st.integers(0, 7))
def test_a_word_counts_the_regions_that_it_names_and_so_does_the_word_before(count):
    words, regions = evidence(names_of(None, 0), scene_of([(0, 0.1 * place) for place in range(count)] + [(1, 0.5)]))
    assert (words.shape[2], regions.shape[2]) == (WORD_EVIDENCE, REGION_EVIDENCE)
    assert [words[0, 1, 1].expm1(), words[0, 0, 2 * THING_SIZE + 1].expm1()] == pytest.approx([count] * 2, abs=0.01)


def test_a_word_between_two_names_gets_their_offset():
    def offset(names, things):
        return float(evidence(names, scene_of(things))[0][0, 2, 3 * THING_SIZE])

    assert offset(names_of(0, 0, None, 1), [(0, 0.1), (1, 0.6)]) == pytest.approx(-1, abs=0.01)
    assert offset(names_of(1, 1, None, 0), [(0, 0.1), (1, 0.6)]) == pytest.approx(1, abs=0.01)
    assert offset(names_of(0, 0, None, 2), [(0, 0.1), (1, 0.6)]) == pytest.approx(-0.3, abs=0.01)  # from the middle
    assert offset(names_of(0, 0, None, None), [(0, 0.1), (1, 0.6)]) == 0


def test_texts_against_one_photo_score_as_pairs_do():
    model, inputs = aligned_model(mu.UniterForImageTextRetrieval), aligned_inputs()
    texts = {name: values for name, values in inputs.items() if "region" not in name}
    photo = {name: values[1:2] for name, values in inputs.items() if "region" in name}
    pairs = model(**texts, **{name: values.repeat_interleave(3, 0) for name, values in photo.items()}).logits[:, 0]
    assert_close(model.score_texts(model.embed_alone(texts), model.embed_alone(photo)), pairs)


def test_the_joint_score_alone_orders_the_candidates_and_lowers_none():
    similarities, joint = torch.rand(20), 5 * torch.randn(20)
    scores = Reranking.of(aligned_model(mu.UniterModel).config)(similarities, joint)
    assert torch.equal(scores.argsort(), joint.argsort()) and (scores >= similarities - 1e-6).all()
