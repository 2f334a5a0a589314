import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import read_lines

import modeling_uniter as mu
from modeling_uniter.tasks import recall
from modeling_uniter.tasks.recall import DEPTH, Reranking, Shortlists, recalls, score_pairs
from modeling_uniter.tasks.registry import get_task
from modeling_uniter.tasks.retrieval import RECALL_NAMES


def by_sorting(scores, own):
    photos = np.argsort(-scores, 1, stable=True) == own[:, None]
    texts = (own[np.argsort(-scores.T, 1, stable=True)] == np.arange(scores.shape[1])[:, None])[np.unique(own)]
    return [100 * found[:, :rank].any(1).mean() for found in (photos, texts) for rank in (1, 5, 10)]


@given(st.integers(1, 60), st.integers(1, 60), st.integers(0, 999))
def test_blocks_rank_as_a_whole_sort_does_even_with_ties(texts, photos, seed):
    rng = np.random.default_rng(seed)
    vectors = [torch.tensor(rng.integers(0, 3, (count, 3))).float() for count in (texts, photos)]
    own = rng.integers(0, photos, texts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recall, "BLOCK_SCORES", 1)
        figures = Shortlists.of_vectors(*vectors).recalls(own)
    assert list(figures.values())[:6] == pytest.approx(by_sorting((vectors[0] @ vectors[1].T).numpy(), own))


def test_no_block_grows_with_the_product(monkeypatch):
    sizes, best_of = [], recall.Candidates.best_of
    monkeypatch.setattr(recall, "BLOCK_SCORES", 20_000)
    monkeypatch.setattr(
        recall.Candidates, "best_of", lambda *given: sizes.append(given[-2].numel()) or best_of(*given[-2:])
    )
    photos = torch.nn.functional.normalize(torch.randn(200, 32))
    own = np.arange(1000) % 200
    with torch.autocast("cpu", torch.bfloat16):
        lists = Shortlists.of_vectors(photos[own], photos)
    assert max(sizes) == 2 * DEPTH * 1000 and 20_000 in sizes and lists.recalls(own)["mean_recall"] == 100
    assert lists.for_texts.scores.dtype == torch.float32 and lists.for_texts.scores.shape == (1000, DEPTH)


def test_reranking_reorders_the_candidates_and_lowers_none():
    scores, own = torch.rand(40, 40), np.arange(40)
    lists = Shortlists.of(lambda block: scores[:, block], 40, 40)
    reranked = lists.reranked(lambda texts, photos: torch.tensor(texts == photos).float() - 5, Reranking(100))
    assert (reranked.for_texts.scores >= lists.for_texts.scores).all()
    assert reranked.recalls(own)["image_r1"] == 100 * (lists.for_texts.places.numpy() == own[:, None]).any(1).mean()


def test_scores_that_are_not_numbers_are_refused():
    with pytest.raises(mu.UserError, match="NaN"):
        recalls(np.full((2, 2), np.nan), np.arange(2))


@pytest.fixture
def pairs(scenes):
    return read_lines(scenes.table("retrieval"))[:24]


def test_the_trainer_and_the_command_share_one_protocol(searchable, scenes, pairs, tmp_path):
    model, processor = mu.load_model(searchable, "retrieval")
    examples = mu.load_examples("retrieval", pairs, scenes.store)
    own, joint = (
        mu.evaluate_model((model, processor), pairs, regions=scenes.store, all_pairs=all_pairs)
        for all_pairs in (False, True)
    )
    arguments = mu.UniterTrainingArguments(tmp_path, use_cpu=True)
    figures = mu.UniterTrainer(model.train(), arguments, None, None, examples, processor).evaluate()
    assert "re-ranked" in own["scoring"] and own["mean_recall"] != joint["mean_recall"]
    for name in RECALL_NAMES:
        assert (figures[f"eval_{name}"], figures[f"eval_joint_{name}"]) == (own[name], joint[name])
    collator = mu.get_collator("retrieval", processor, model.config)
    for wanted in (None, "mean_recall", "eval_joint_mean_recall"):
        assert get_task("retrieval").metric_to_follow(wanted, collator, examples) == "joint_mean_recall"


@pytest.mark.parametrize("all_pairs", [False, True])
def test_bfloat16_on_a_cpu(searchable, scenes, pairs, all_pairs):
    options = {"regions": scenes.store, "task": "retrieval", "all_pairs": all_pairs}
    exact, quick = (mu.evaluate_model(searchable, pairs, bf16=bf16, **options)["mean_recall"] for bf16 in (False, True))
    assert quick == pytest.approx(exact, abs=5)


def test_joint_scores_do_not_tie_in_bfloat16(searchable, scenes, pairs):
    model, processor = mu.load_model(searchable, "retrieval")
    examples = mu.load_examples("retrieval", pairs, scenes.store)
    rows, photos = np.divmod(np.arange(400), 20)
    with torch.autocast("cpu", torch.bfloat16):
        scores = score_pairs(model, mu.get_collator("retrieval", processor, model.config), examples, rows, photos, 4096)
    assert len(scores.unique()) > 350
