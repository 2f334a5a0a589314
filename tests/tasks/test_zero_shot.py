"""Classifying by names scores few pairs, and finds what scoring all would."""

from types import SimpleNamespace

import pytest
import torch
from support import read_lines
from transformers import pipeline

import modeling_uniter as mu
from modeling_uniter.tasks import classification, running
from modeling_uniter.tasks.recall import Reranking

PHOTOS = [f"{number:05}.png" for number in (3, 1, 3, 2, 0, 4)]


@pytest.fixture(scope="module")
def labels(scenes):
    return list(dict.fromkeys(row["text"] for row in read_lines(scenes.table("pretrain"))))[:100]


@pytest.mark.parametrize(("count", "noise"), [(2, 9), (16, 9), (17, 0.5), (300, 0), (300, 0.5), (300, 30)])
@pytest.mark.parametrize("seed", range(3))
def test_the_joint_model_goes_as_deep_as_it_disagrees(scenes, monkeypatch, count, noise, seed):
    generator, scored = torch.Generator().manual_seed(seed), []
    cosines = 0.03 * torch.randn(5, count, generator=generator)
    truth = 100 * cosines - 7 + noise * torch.randn(5, count, generator=generator)
    monkeypatch.setattr(classification, "shortlist_of", lambda model: SimpleNamespace(is_fitted=True))
    monkeypatch.setattr(Reranking, "of", lambda config: Reranking(0.01, True))
    monkeypatch.setattr(classification, "embed_photos", lambda *_: cosines)
    monkeypatch.setattr(classification, "embed_texts", lambda *_: torch.eye(count))

    def score_pairs(model, collator, table, rows, photos, tokens):
        assert table.values("text", rows) == list(map(str, rows)) and table.keys.equals(examples.keys)
        scored.extend(zip(photos, rows, strict=True))
        return truth[photos, rows]

    monkeypatch.setattr(classification, "score_pairs", score_pairs)
    examples = mu.load_examples("retrieval", [{"image": name, "text": "-"} for name in PHOTOS], scenes.store)
    logits, joint = classification.label_logits(
        SimpleNamespace(config=mu.UniterConfig()), None, examples, list(map(str, range(count)))
    )
    expected, is_scored = truth[[0, 1, 0, 2, 3, 4]], ~joint.isnan()
    assert len(set(scored)) == len(scored) <= 5 * min(count, 64 if noise > 1 else 24)
    assert torch.equal(joint[is_scored], expected[is_scored])
    torch.testing.assert_close(logits[is_scored], expected[is_scored], atol=1e-4, rtol=0)
    assert (logits.where(is_scored, torch.inf).amin(1) >= logits.where(~is_scored, -torch.inf).amax(1)).all()
    if noise == 30:
        assert len(scored) == 5 * 64
    else:
        assert torch.equal(logits.argmax(1), expected.argmax(1))


@pytest.mark.parametrize("seed", range(3))
def test_the_starter_stops_once_no_label_can_lead(scenes, monkeypatch, seed):
    generator, config = torch.Generator().manual_seed(seed), SimpleNamespace(is_grounded=True, is_aligned=True)
    cosines, verdicts = 0.03 * torch.randn(5, 300, generator=generator), torch.randn(5, 300, generator=generator)
    weights = classification.CLASS_WEIGHT * (torch.rand(300, generator=generator) < 0.5)
    monkeypatch.setattr(classification, "embed_photos", lambda *_: cosines)
    monkeypatch.setattr(classification, "embed_texts", lambda *_: torch.eye(300))
    monkeypatch.setattr(classification, "_truth_weights", lambda *_: weights)
    monkeypatch.setattr(classification, "score_pairs", lambda *given: verdicts[given[4], given[3]])
    examples = mu.load_examples("retrieval", [{"image": name, "text": "-"} for name in PHOTOS[1:]], scenes.store)
    logits, joint = classification.label_logits(SimpleNamespace(config=config), None, examples, ["label"] * 300)
    whole = cosines / Reranking.of(config).weight + weights * verdicts.sigmoid().log()
    assert torch.equal(logits.argmax(1), whole.argmax(1)) and (~joint.isnan()).sum(1).max() <= 16


@pytest.mark.parametrize("checkpoint", ["pretrained", "searchable"])
def test_many_labels_give_the_best_of_all_pairs_with_its_match(checkpoint, labels, scenes, request, monkeypatch):
    model = mu.load_model(request.getfixturevalue(checkpoint), "retrieval")
    given = {"regions": scenes.store, "labels": labels, "template": "{}"}
    records = mu.predict(model, [{"image": name} for name in PHOTOS], **given)
    pairs = mu.predict(model, [{"image": one["image"], "text": one["label"]} for one in records], regions=scenes.store)
    matches = torch.tensor([pair["score"] for pair in pairs]).sigmoid().tolist()
    assert [one["match"] for one in records] == pytest.approx(matches, abs=1e-5)

    with monkeypatch.context() as launch:  # a pipeline's photos are its own process's
        launch.setattr(running, "rank_and_count", lambda: (1, 2))
        classify = pipeline("uniter-retrieval", model=model[0], processor=model[1], hypothesis_template="{}")
        rows = [{"image": name, "candidate_labels": labels} for name in PHOTOS]
        rows.insert(1, {"image": PHOTOS[0], "candidate_labels": labels[:2]})
        results = classify(rows, regions=scenes.store)
    assert {one["label"] for one in results.pop(1)} == set(labels[:2])
    for (best, *_), record in zip(results, records, strict=True):
        expected = {"label": record["label"], "score": max(record["probabilities"].values()), "match": record["match"]}
        assert best == pytest.approx(expected, abs=1e-4)

    monkeypatch.setattr(classification, "ALL_UP_TO", len(labels))
    whole = mu.predict(model, [{"image": name} for name in PHOTOS], **given)
    assert [one["label"] for one in whole] == [one["label"] for one in records]
