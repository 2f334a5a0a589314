"""The ranking, with a tiny untrained model of the starter's kind."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import CLASS_NAMES, detected_regions, tiny_config
from torch.nn import functional

import modeling_uniter as mu
from modeling_uniter.processing.regions import Regions, pad_regions
from modeling_uniter.sentences.layout import plain_names
from modeling_uniter.tasks.ranking import Query, highest, ranked
from modeling_uniter.tasks.ranking_steps import TorchSteps, photo_arrays
from modeling_uniter.tasks.twins import as_detected

seeds = st.integers(0, 10**6)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    additions = {"aligned": {"classes": CLASS_NAMES}, "grounding": {"words": 5, "tokens": 10}}
    model = mu.UniterForImageTextRetrieval(tiny_config(additions=additions)).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.normal_(std=0.02 if "truth" in name else 0.3)
    model.truth.joint_always.abs_()
    return model


@given(seeds, st.integers(1, 30), st.floats(-2, 2))
def test_stopping_early_gives_the_best_of_all(seed, count, least):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=100).round(2)
    best = ranked(scores + 0.001 + rng.random(100), scores.__getitem__, count, least)
    assert best.places.tolist() == [place for place in highest(scores, count) if scores[place] >= least]


@given(seeds)
def test_a_hits_score_is_the_models_own_whatever_it_is_padded_with(model, seed):
    torch.manual_seed(seed)
    photos = [detected_regions(seed + place).first(2 + place) for place in range(5)]
    ids, vector = torch.randint(10, (2 + seed % 9,)), functional.normalize(torch.randn(1, photos[0].features.shape[1]))
    own = [float(model(ids[None], text_features=vector, **pad_regions([one], True)).logits) for one in photos]

    def read(places):
        return photo_arrays([photos[place] for place in places])

    query = Query(TorchSteps(model), ids.numpy(), vector[0].numpy())
    bounds = query.bounds(read, np.array(list(map(len, photos))))
    assert (bounds >= np.array(own) - 1e-3).all()
    assert query.best(read, bounds, 2).scores == pytest.approx(sorted(own)[:-3:-1], abs=1e-3)


@given(seeds)
def test_boxes_alone_get_a_detectors_errors_but_a_target_keeps_its_place(seed):
    names = plain_names(CLASS_NAMES)
    boxes, named = torch.tensor([[10.0, 10, 60, 80], [50, 20, 90, 40]]), list(filter(None, names))[:2]
    photo = Regions(torch.empty(2, 0), boxes, (100, 100), objects=named)
    seen, again = (as_detected(photo, names, 8, seed, keep_all=True) for _ in range(2))
    assert torch.equal(seen.boxes, again.boxes) and not seen.features.any()
    assert (seen.boxes[:2] - boxes).abs().max() < 20 and torch.allclose(seen.class_probs.sum(1), torch.ones(len(seen)))
    assert [names[column] for column in as_detected(photo, names, 8).class_probs.argmax(1)] == named
