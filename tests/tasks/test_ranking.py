"""The ranking, with a tiny untrained model of the starter's kind."""

from functools import partial
from itertools import islice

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
from modeling_uniter.tasks import ranking
from modeling_uniter.tasks.collator import as_detected
from modeling_uniter.tasks.ranking import Query, Ranking, highest
from modeling_uniter.tasks.ranking_steps import photo_arrays, torch_step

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


@given(seeds, st.integers(1, 30), st.floats(0.1, 0.9))
def test_scoring_only_the_leaders_gives_the_best_of_all(seed, count, least):
    rng, scored = np.random.default_rng(seed), []
    scores = rng.normal(size=100).round(2)
    best = Ranking(lambda places: scored.extend(places) or scores[places], least)
    best.add(np.arange(100), scores + rng.random(100) / 10)
    passing = [place for place in highest(scores, count) if ranking.sigmoid(scores[place]) >= least]
    assert [hit.place for hit in islice(best, count)] == passing and len(set(scored)) == len(scored) < 60


def test_beside_a_photo_those_that_fit_come_first_and_the_most_alike_of_them_leads():
    (best := Ranking(None, likeness=np.array([0.9, -0.2, 0.3, 0.8]))).add(np.arange(4), np.array([-3, 5, 0.1, -0.1]))
    places, scores, _ = zip(*best, strict=True)
    assert places == (2, 1, 3, 0) and list(scores) == sorted(scores, reverse=True)


def pooled(scores, estimates, least=0.0):
    query, looked = Query.__new__(Query), []
    query.claims = {"reach": np.zeros(1)}
    query.run = lambda step, places: looked.extend(places) or {"bound": scores[places]}
    return query.hits(np.array, np.ones(len(scores)), lambda: estimates, least), looked


def test_the_pool_grows_while_its_leaders_come_late():
    scores = np.linspace(0, -9, 5000, dtype=np.float32)
    estimates, hidden = scores.copy(), [140, 150, 300, 400, 600]
    scores[hidden] = 5, 4, 3, 2, 1
    hits, looked = pooled(scores, estimates)
    assert [hit.place for hit in islice(hits, 6)] == [*hidden, 0] and len(looked) == 4 * ranking.POOL


@given(seeds, st.sampled_from([0, 0.5]))
def test_later_pools_give_each_candidate_once_and_leave_the_first_hits_as_they_are(seed, least):
    scores, noise = np.random.default_rng(seed).normal(size=(2, 1500)).astype(np.float32)
    hits, looked = pooled(scores, scores + noise / 4, least)
    first = [hit.place for hit in islice(hits, 10)]
    assert first == highest(scores, 10).tolist() and len(looked) == ranking.POOL
    every = first + [hit.place for hit in hits]
    assert len(every) == len(set(every)) and (least or len(every) == 1500) and len(every) > 0.95 * (scores > 0).sum()


@given(seeds)
def test_a_hits_score_is_the_models_own_whatever_it_is_padded_with(model, seed):
    torch.manual_seed(seed)
    photos = [detected_regions(seed + place).first(2 + place) for place in range(5)]
    ids, vector = torch.randint(10, (2 + seed % 9,)), functional.normalize(torch.randn(1, photos[0].features.shape[1]))
    own = [float(model(ids[None], text_features=vector, **pad_regions([one], True)).logits) for one in photos]

    def read(places):
        return photo_arrays([photos[place] for place in places])

    query, sizes = Query(partial(torch_step, model), ids.numpy(), vector[0].numpy()), np.array(list(map(len, photos)))
    assert (query.bounds(read, np.arange(5), sizes) >= np.array(own) - 1e-3).all()
    scores = [hit.score for hit in query.hits(read, sizes, None, 0, None)]
    assert scores == pytest.approx(sorted(own, reverse=True), abs=1e-3)


@given(seeds)
def test_boxes_alone_get_a_detectors_errors_but_a_target_keeps_its_place(seed):
    names = plain_names(CLASS_NAMES)
    boxes, named = torch.tensor([[10.0, 10, 60, 80], [50, 20, 90, 40]]), list(filter(None, names))[:2]
    photo = Regions(torch.empty(2, 0), boxes, (100, 100), objects=named)
    seen, again = (as_detected(photo, names, 8, seed, keep_all=True) for _ in range(2))
    assert torch.equal(seen.boxes, again.boxes) and not seen.features.any()
    assert (seen.boxes[:2] - boxes).abs().max() < 20 and torch.allclose(seen.class_probs.sum(1), torch.ones(len(seen)))
    assert [names[column] for column in as_detected(photo, names, 8).class_probs.argmax(1)] == named
