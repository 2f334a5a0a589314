import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import CLASSES, random_inputs, random_regions, read_json, read_lines, tiny_config
from torch.testing import assert_close

import modeling_uniter as mu
from modeling_uniter.data.sampling import NONE, Negatives
from modeling_uniter.fitting.calibration import fit_weight
from modeling_uniter.fitting.set_aside import photos_to_set_aside
from modeling_uniter.model.linear_path import log_odds
from modeling_uniter.model.modeling_uniter import contrastive_loss
from modeling_uniter.tasks.recall import embed_photos, embed_texts, shortlist_of
from modeling_uniter.tasks.registry import get_task

ADDED = ("sentences.", "linear_path.", "matcher.")


def weights(folder):
    return load_file(folder / "model.safetensors")


def recall(model, scenes, **options):
    data = {"regions": scenes.store, "split": "validation", "task": "retrieval"}
    return mu.evaluate_model(model, scenes.table("retrieval"), **data, **options)


def test_the_contrastive_loss_by_hand():
    logits = torch.tensor([[2.0, 0.0], [1.0, 3.0]])
    by_row, by_column = 2 * math.log1p(math.exp(-2)), math.log1p(math.exp(-1)) + math.log1p(math.exp(-3))
    assert contrastive_loss(logits, torch.eye(2)).item() == pytest.approx((by_row + by_column) / 4)
    assert contrastive_loss(logits, torch.ones(2, 2)) == 0  # another true pair is no rival


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=2, max_size=4), st.integers(0, 99))
def test_vectors_ignore_padding_and_batch_mates(lengths, seed):
    config = tiny_config(
        additions={"linear_path": {"classes": CLASSES}, "score_weights": {"encoder": 0.5, "rerank": 0}}
    )
    shortlist = shortlist_of(mu.UniterForImageTextRetrieval(config).eval())
    inputs = random_inputs(*zip(*lengths, strict=True), seed=seed)
    inputs["region_labels"] = torch.rand(*inputs["region_mask"].shape, CLASSES)
    inputs["region_positions"][0, 0, 6] = 1  # only this photo has a region for the whole of it
    for row, (words, regions) in enumerate(lengths):
        alone = {name: value[[row], : regions if "region" in name else words] for name, value in inputs.items()}
        for vectors in (shortlist.text_vectors, shortlist.photo_vectors):
            assert_close(vectors(inputs)[row], vectors(alone)[0], atol=1e-5, rtol=1e-4)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=2, max_size=20), st.integers(0, 99))
def test_a_hard_negative_is_a_look_alike_and_never_a_true_pair(pairs, seed):
    photos, captions = np.array(pairs).T
    negatives, rows = Negatives(photos, captions), np.arange(len(pairs))
    seeds = rows.astype(np.uint64) + np.uint64(100 * seed)
    uniform = negatives.wrong_photos(rows, seeds)
    nearest = (np.arange(negatives.num_photos)[:, None] + 1) % negatives.num_photos
    negatives.look_alikes = (np.arange(negatives.num_photos), nearest)
    assert (negatives.wrong_photos(rows, seeds, 0) == uniform).all()
    for row, drawn in enumerate(negatives.wrong_photos(rows, seeds, 1)):
        (alike,) = nearest[photos[row]]
        assert drawn == (uniform[row] if (alike, captions[row]) in pairs else alike)
        assert drawn == NONE or (drawn, captions[row]) not in pairs


def test_a_score_gets_weight_only_if_it_helps():
    truth, base = torch.eye(200, dtype=torch.bool), torch.randn(200, 200) + 2 * torch.eye(200)

    def weight_of(extra, gain=0):
        return fit_weight(base, extra, truth, lambda w: truth[range(200), (base + w * extra).argmax(1)].sum(), gain)

    equal = 10 * (torch.randn(200, 200) + 2 * truth)  # as good as the base, at ten times its scale
    assert weight_of(equal) == pytest.approx(0.1, rel=0.3) and weight_of(equal, gain=150) == 0
    assert weight_of(torch.randn(200, 200) - truth.float()) == weight_of(torch.ones(200, 200)) == 0


def test_log_odds_stay_exact_for_a_sure_answer():
    assert_close(log_odds(torch.tensor([[40.0, 0], [1, 0], [0, 0]])), torch.tensor([[40.0, -40], [1, -1], [0, 0]]))


def test_the_same_photos_are_set_aside_in_any_order(scenes):
    rows = read_lines(scenes.table("pretrain"))
    forwards, backwards, few = (
        photos_to_set_aside(mu.load_examples("pretrain", part, scenes.store, split="all"))
        for part in (rows, rows[::-1], rows[:31])
    )
    assert forwards == backwards and len(forwards) == 40 and few == []


def test_a_run_reports_each_stage_and_ends_no_worse_than_its_linear_path(searchable):
    result = read_json(searchable / "results.json")
    assert result["aside_reranked_recall"] >= result["aside_shortlist_recall"] >= result["aside_linear_recall"] > 50


def test_evaluation_says_how_it_scored(searchable, scenes):
    listed, every_pair = recall(searchable, scenes), recall(searchable, scenes, all_pairs=True)
    assert listed["scoring"] == "shortlist, with its best 16 re-ranked" and "scoring" not in every_pair
    assert listed["shortlist_mean_recall"] > 50 > recall(searchable, scenes, shuffle_images=True)["mean_recall"]


def test_the_sentence_model_stays_the_text_model(searchable, scenes):
    trained, start = weights(searchable), weights(scenes.bert)
    name = "encoder.layer.0.attention.self.query.weight"
    assert torch.equal(trained[f"sentences.{name}"], start[f"bert.{name}"])
    assert not torch.equal(trained[f"uniter.{name}"], start[f"bert.{name}"])


@pytest.mark.parametrize("task", ["pretrain", "retrieval", "vqa"])
def test_the_papers_recipes_have_no_addition(task, train, searchable, tmp_path):
    for name, recipe in get_task(task).recipes().items():
        added = {"linear_steps", "hard_negative_rate", "anchored_start", "vqa_shortcut"}
        assert name == "laptop" or not (added & recipe.keys() or "itc" in recipe.get("objectives", ()))
    small = {"num_negatives": 1, "num_hard_negatives": 0} if task == "retrieval" else {}
    train(task, tmp_path, model=searchable, recipe="base", **small)
    assert not [name for name in weights(tmp_path) if name.startswith(ADDED)]
    assert read_json(tmp_path / "config.json")["additions"] == {}


def test_a_centred_box_term_tells_places_apart(scenes):
    examples = mu.load_examples("pretrain", scenes.table("pretrain"), scenes.store)
    likeness = []
    for centred in (False, True):
        image = mu.start_model(examples, scenes.bert, anchored_start=centred)[0].uniter.img_embeddings
        places = image.pos_layer_norm(image.pos_linear(examples.read_photos([0])[0].positions))
        likeness.append(torch.cosine_similarity(places[0], places[3], dim=0).item())
    assert likeness[0] > 0.3 and likeness[1] == pytest.approx(-1, abs=1e-3)  # opposite corners


def test_a_shortlist_is_fitted_to_a_checkpoint_without_one(uniter, pretrained, scenes, tmp_path):
    data = ("--data", scenes.table("retrieval"), "--regions", scenes.store, "--split", "train")
    uniter("shortlist", pretrained, *data, "--output-dir", tmp_path)
    kept = {name: value for name, value in weights(tmp_path).items() if not name.startswith(ADDED)}
    assert_close(kept, weights(pretrained), atol=0, rtol=0)
    result = recall(tmp_path, scenes)
    assert result["scoring"].startswith("shortlist") and result["mean_recall"] > 70
    assert "does not match texts to photos" in uniter("shortlist", scenes.bert, *data, "--output-dir", "x", fails=True)


def test_a_shortlist_over_an_earlier_run_leaves_only_the_users_files(train, pretrained, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("modeling_uniter.training.shortlisting.SETTINGS", {"linear_steps": 2})
    rows, folder, table = read_lines(scenes.table("retrieval"))[:6], tmp_path / "model", tmp_path / "pairs.csv"
    table.write_text("image,text\n" + "".join(f"{row['image']},{row['text']} é\n" for row in rows), "cp1252")
    train("retrieval", folder, train=rows, train_split=None, model=pretrained, lora=True, max_steps=1)
    (folder / "README.md").write_text("mine")
    data = {"regions": scenes.store, "encoding": "cp1252"}
    with pytest.raises(ValueError, match="--overwrite"):
        mu.fit_shortlist(pretrained, table, folder, **data)
    mu.fit_shortlist(pretrained, table, folder, overwrite=True, **data)
    assert not [*folder.glob("adapter*"), *folder.glob("run.json"), *folder.glob("results.json")]
    assert (folder / "README.md").read_text() == "mine" and hasattr(mu.load_model(folder)[0], "linear_path")


def test_photos_with_and_without_classes_mix(train, tmp_path):
    regions = {str(n): random_regions(seed=n, **({} if n % 2 else {"class_probs": None})) for n in range(6)}
    rows = [{"image": key, "text": "red " * (int(key) + 1)} for key in regions]
    train("pretrain", tmp_path, train=rows, train_split=None, regions=regions, linear_steps=20)
    model, processor = mu.load_model(tmp_path, "retrieval")
    collator, examples = (
        mu.get_collator("retrieval", processor, model.config),
        mu.load_examples("retrieval", rows, regions),
    )
    photos = embed_photos(model, collator, examples)
    assert model.linear_path.classes == CLASSES and (embed_texts(model, collator, examples) @ photos.T).isfinite().all()
    for row in (0, 1):
        assert_close(embed_photos(model, collator, examples.select([row]))[0], photos[row], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("start", ["bert", "searchable"])
def test_an_adapter_keeps_what_was_fitted(start, train, searchable, scenes, tmp_path):
    rows, base = read_lines(scenes.table("retrieval")), scenes.bert if start == "bert" else searchable
    fitting = [row | {"split": "train"} for row in rows[:40]]
    held_out = [row | {"split": "val"} for row in rows[-8:]]
    trained = train("retrieval", tmp_path, train=fitting, validation=held_out, model=base, lora=True, linear_steps=2)
    reloaded = mu.evaluate_model(tmp_path, held_out, regions=scenes.store)
    assert reloaded == pytest.approx({name: trained[name] for name in reloaded})
    assert hasattr(mu.load_model(tmp_path)[0], "linear_path")
