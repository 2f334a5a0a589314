"""What is fitted before training: the shortlist, the anchored start, and the probe of labels."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import CLASSES, random_inputs, random_regions, read_json, read_lines, tiny_config
from torch.nn import functional
from torch.testing import assert_close
from transformers import set_seed

import modeling_uniter as mu
from modeling_uniter.data.sampling import NONE, Negatives
from modeling_uniter.model.linear_path import log_odds
from modeling_uniter.model.modeling_uniter import contrastive_loss
from modeling_uniter.tasks.recall import embed_photos, embed_texts, shortlist_of
from modeling_uniter.tasks.registry import get_task
from modeling_uniter.training.fitting import fit_probe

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


def test_log_odds_stay_exact_for_a_sure_answer():
    assert_close(log_odds(torch.tensor([[40.0, 0], [1, 0], [0, 0]])), torch.tensor([[40.0, -40], [1, -1], [0, 0]]))


def test_python_and_the_command_give_the_same_model(scenes, tmp_path):
    rows = [{"image": row["image"], "text": row["text"]} for row in read_lines(scenes.table("retrieval"))[:40]]
    settings, run = {"linear_steps": 5, "hard_negative_rate": 0.5}, {"max_steps": 4, "batch_size": 4}
    recipe = {"extends": None, "save_strategy": "no", **run, **settings}
    data = {"regions": scenes.store, "model": scenes.bert, "recipe": recipe}
    mu.train_model("retrieval", rows, output_dir=tmp_path / "command", **data)

    examples, arguments = mu.load_examples("retrieval", rows, scenes.store), mu.UniterTrainingArguments(tmp_path, **run)
    set_seed(arguments.seed)
    model, processor = mu.start_model(examples, scenes.bert, **settings)
    collator = mu.get_collator("retrieval", processor, model.config, **settings)
    mu.UniterTrainer(model, arguments, collator, examples, None, processor).train()
    assert_close(model.state_dict(), load_file(tmp_path / "command" / "model.safetensors"))
    assert model.config.additions == read_json(tmp_path / "command" / "config.json")["additions"]


def test_a_starts_linear_path_is_replaced_only_by_a_better_one(train, scenes, tmp_path):
    def path_after(rows, steps):
        model = mu.start_model(mu.load_examples("retrieval", rows, scenes.store), tmp_path, linear_steps=steps)[0]
        return model.linear_path.photo_map.weight if steps else model.config.additions

    rows = read_lines(scenes.table("retrieval"))
    train("retrieval", tmp_path, linear_steps=1, max_steps=1)
    own = weights(tmp_path)["linear_path.photo_map.weight"]
    assert not path_after(rows, 40).equal(own)
    assert path_after(rows[-8:], 40).equal(own) and path_after(rows[-8:], 0) == {}


def test_an_encoder_that_learns_vectors_is_its_own_shortlist(train, tmp_path):
    train("pretrain", tmp_path, objectives="itm=1,itc=1", max_steps=1)
    scores = read_json(tmp_path / "config.json")["additions"]["score_weights"]
    assert scores["encoder"] == 1 and scores["rerank"] > 0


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
        added = {"linear_steps", "hard_negative_rate", "anchored_start"}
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
    monkeypatch.setattr("modeling_uniter.training.starting.SHORTLIST", {"linear_steps": 2})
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


def drawn(count, names):
    labels = torch.arange(count) % len(names)
    return functional.normalize(names[labels] + 0.1 * torch.randn(count, names.shape[1])), labels


@pytest.mark.parametrize("are_names_right", [True, False])
def test_names_count_as_far_as_the_rows_bear_them_out(are_names_right):
    names = functional.normalize(torch.randn(6, 32))
    (features, labels), (unseen, truth) = drawn(18, names), drawn(300, names)
    guess = 20 * (names if are_names_right else names.roll(1, 0))
    kept = labels < 5  # the last label has no row
    probe = fit_probe(features[kept], labels[kept], np.arange(15), guess, tiny_config(num_labels=6))
    is_right = functional.linear(unseen, **probe).argmax(1) == truth
    assert is_right[truth < 5].float().mean() > 0.9 and (is_right[truth == 5].float().mean() > 0.5) == are_names_right


def test_numbers_come_back_in_their_own_units():
    features = functional.normalize(torch.randn(60, 8))
    values, config = 1000 + 50 * features[:, 0], tiny_config(num_labels=1, problem_type="regression")
    probe = fit_probe(features, values, np.arange(60), torch.ones(1, 8), config)
    assert functional.linear(features, **probe)[:, 0].tolist() == pytest.approx(values.tolist(), abs=1)
