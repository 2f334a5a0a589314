"""What only some tasks have: their variants, labels and submission files."""

import csv

import pytest
import torch
from support import read_json, read_lines, shared
from torch.testing import assert_close

import modeling_uniter as mu
from modeling_uniter.tasks.vqa import read_answer_list


@pytest.fixture
def fit(train, scenes):
    """On a few rows, none of them for validation."""

    def run(task, folder, **options):
        rows = [row for row in read_lines(scenes.table(task)) if row["split"] == "train"][:96]
        return train(task, folder, **({"train": rows} | options))

    return run


@pytest.fixture
def predict(scenes, tmp_path):
    def run(rows, name=None):
        return mu.predict(tmp_path / "model", rows, regions=scenes.store, output=name and tmp_path / name)

    return run


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("nlvr2", {"reasoning_head": "triplet"}),
        ("nlvr2", {"reasoning_head": "pair", "second_image_type": 1}),
        ("referring", {"referring_layers": 2, "referring_loss": "rank"}),
        ("retrieval", {"num_negatives": 5, "num_hard_negatives": 2}),
        ("vcr-pretrain", {"objectives": "itm"}),
    ],
)
def test_variants_train_and_are_saved(fit, tmp_path, task, settings):
    result = fit(task, tmp_path, **settings, validation_fraction=0.1, eval_steps=3)
    config = read_json(tmp_path / "config.json")
    assert all(config.get(name, value) == value for name, value in settings.items()) and result["train_loss"] > 0
    assert ("wra_matched_distance" in result) == (task == "vcr-pretrain")


def test_a_file_holds_what_its_ending_says(fit, predict, tmp_path):
    fit("vqa", tmp_path / "model")
    (record,) = predict([{"image": "00001.png", "text": "what colour"}], "out.csv")
    assert next(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))["answer"] == record["answer"]
    fit("nlvr2", tmp_path / "model", overwrite=True)
    records = predict([{"images": ["00001.png", "00002.png"], "text": "red"}], "out.json")
    assert read_json(tmp_path / "out.json") == records


def test_vqa_submission_and_given_answers(fit, predict, tmp_path):
    (tmp_path / "answers.txt").write_text("red\n\nBlue\n")
    fit("vqa", tmp_path / "model", answers=tmp_path / "answers.txt")
    (record,) = predict([{"id": "12", "image": "00001.png", "text": "what colour"}], "out.json")
    assert record["answer"] in ("red", "Blue")
    assert read_json(tmp_path / "out.json") == [{"question_id": 12, "answer": record["answer"]}]


def test_the_vqa_shortcut_starts_standardised_and_changes_no_answer(fit, scenes, tmp_path):
    fit("vqa", tmp_path, vqa_shortcut=False)
    examples = mu.load_examples("vqa", scenes.table("vqa"), scenes.store).select(range(100))
    plain, processor = mu.load_model(tmp_path)
    extended, _ = mu.start_model(examples, tmp_path, vqa_shortcut=True, anchored_start=True)
    batch = mu.get_collator("vqa", processor, plain.config)(list(examples))
    seen = []
    extended.shortcut.standardiser.register_forward_hook(lambda module, inputs, output: seen.append(output))
    output = extended.eval()(**batch)
    assert not hasattr(plain, "shortcut") and output.hidden_states is None
    assert_close(output.logits, plain(**batch).logits)
    assert seen[0].mean(0).abs().max() < 1e-3 and seen[0].std(0).median().item() == pytest.approx(1, abs=0.02)
    assert extended(**batch, output_hidden_states=True).hidden_states is not None
    with pytest.raises(ValueError, match="trained with `region_features`"):
        extended(input_ids=batch["input_ids"])


def test_entailment_leaves_the_vqa_shortcut_behind(fit, scenes, tmp_path):
    fit("vqa", tmp_path, vqa_shortcut=True)
    model, _ = mu.start_model(mu.load_examples("entailment", scenes.table("entailment"), scenes.store), tmp_path)
    assert not hasattr(model, "shortcut")


def test_vqa_soft_targets_equal_the_reference(scenes):
    rows = read_lines(shared("data/coco/vqa_v2_ten_answers.jsonl"))
    answers = read_answer_list(shared("data/formats/vqa_v2/ans2label.json"))
    examples = mu.load_examples(
        "vqa", [row | {"image": "00001.png"} for row in rows], scenes.store, columns={"text": "question"}
    )
    model, processor = mu.start_model(examples, scenes.bert, answers=answers)
    labels = mu.get_collator("vqa", processor, model.config)(list(examples))["labels"]
    for row, expected in zip(labels, read_lines(shared("reference/scorers/vqa_soft_targets.jsonl")), strict=True):
        assert row[expected["labels"]].tolist() == pytest.approx(expected["scores"])
        assert row.count_nonzero() == len(expected["labels"])


def test_nlvr2_submission(fit, predict, tmp_path):
    fit("nlvr2", tmp_path / "model")
    (record,) = predict([{"id": "dev-8-0-1", "images": ["00001.png", "00002.png"], "text": "red"}], "out.csv")
    assert (tmp_path / "out.csv").read_text() == f"dev-8-0-1,{record['label']}\n"


def test_vcr_person_tokens_and_leaderboard_file(fit, predict, scenes, tmp_path):
    fit("vcr", tmp_path / "model")
    row = {"image": "00001.png", "text": [[1, 0], "is"], "objects": ["circle", "person"]}
    row |= {"choices": ["red", "blue", "green", "white"], "rationales": ["top", "left", "right", "bottom"]}
    records = predict([row | {"id": "test-10"}, row | {"id": "test-2"}], "out.csv")
    header, *lines = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == shared("reference/scorers/vcr_predictions.csv").read_text().splitlines()[0].split(",")
    assert [line[0] for line in lines] == ["test-2", "test-10"]
    assert float(lines[0][header.index("rationale_conditioned_on_a1_2")]) == records[1]["rationale_scores"][1][2]

    model, processor = mu.load_model(tmp_path / "model")
    examples = mu.load_examples("vcr", [row], scenes.store, extra_regions=scenes.store)
    inputs = mu.get_collator("vcr", processor, model.config)([examples[0]])
    assert processor.tokenizer.convert_ids_to_tokens(inputs["input_ids"][0, 0, 1:4]) == ["person_1", "circle", "is"]
    assert inputs["region_mask"].shape == (1, 8)


def test_the_second_stage_keeps_the_mlm_head(pretrained, scenes):
    before, _ = mu.load_model(pretrained)
    after, _ = mu.start_model(mu.load_examples("vcr-pretrain", scenes.table("vcr"), scenes.store), pretrained)
    assert after.config.vocab_size == before.config.vocab_size + 81
    for name, weight in before.cls.state_dict().items():
        assert torch.equal(after.cls.state_dict()[name][: len(weight)], weight), name
    types = after.uniter.embeddings.token_type_embeddings.weight
    assert torch.equal(types, before.uniter.embeddings.token_type_embeddings.weight[[0, 1, 0, 0]])


def test_any_number_of_choices(fit, predict, tmp_path):
    rows = [
        {"image": "00001.png", "text": "what", "choices": ["red", "blue"], "label": "Blue"},
        {"image": "00002.png", "text": "what", "choices": ["red", "blue", "top", "left", "a"], "label": "left"},
    ]
    fit("multiple-choice", tmp_path / "model", train=rows, train_split=None)
    assert [len(record["scores"]) for record in predict(rows)] == [2, 5]


def test_referring_names_its_boxes_and_their_best_recall(fit, scenes, tmp_path):
    fit("referring", tmp_path / "model")
    rows = [{"image": "00001.png", "text": "red", "box": box} for box in ([0, 0, 30, 32], [20, 20, 40, 40])]
    annotated = mu.extract_regions(scenes.photos, tmp_path / "store", mu.load_extractor("pixels", cells=2), boxes=rows)
    for store, expected in ((scenes.store, ["detected", 50, 12.5]), (annotated, ["annotated", 100, 50])):
        result = mu.evaluate_model(tmp_path / "model", rows, regions=store)
        assert [result[name] for name in ("boxes", "best_possible", "random_box")] == expected
    with pytest.raises(ValueError, match=r"row 1: .*outside its 64×64 photo"):
        mu.evaluate_model(tmp_path / "model", [rows[0] | {"box": [0, 0, 99, 9]}], regions=annotated)


@pytest.mark.parametrize(
    ("labels", "metric", "field"),
    [
        (["=cmd", "Dog", "dog "], "macro_f1", "probabilities"),
        ([["a", "b"], [], ["b"]], "auroc", "probabilities"),
        ([0.5, 2, -1], "mse", "value"),
    ],
)
def test_own_labels_and_the_best_checkpoint(fit, predict, tmp_path, labels, metric, field):
    rows = [{"image": f"{index:05d}.png", "label": labels[index % 3]} for index in range(30)]
    options = {
        "train": rows,
        "train_split": None,
        "validation": rows,
        "allow_overlap": True,
        "save_strategy": "steps",
        "learning_rate": 0.03,
    }
    result = fit(
        "classification", tmp_path / "model", **options, max_steps=6, eval_steps=1, metric_for_best_model=metric
    )
    history = [
        entry[f"eval_{metric}"]
        for entry in read_json(tmp_path / "model/trainer_state.json")["log_history"]
        if f"eval_{metric}" in entry
    ]
    assert len(set(history)) > 1 and result[metric] == pytest.approx((min if metric == "mse" else max)(history))
    records = predict(rows, "out.csv")
    assert field == "value" or len(records[0][field]) == 2
    assert not any(
        cell.startswith("=") for row in csv.reader((tmp_path / "out.csv").read_text().splitlines()) for cell in row
    )


def test_unknown_labels_and_other_tasks_are_refused(fit, scenes, tmp_path):
    fit("classification", tmp_path)
    with pytest.raises(ValueError, match="row 1: the label 'middle' is not one of the model's"):
        mu.evaluate_model(tmp_path, [{"image": "00001.png", "text": "red", "label": "middle"}], regions=scenes.store)
    with pytest.raises(ValueError, match=r"trained for classification, not vqa.*uniter train vqa"):
        mu.evaluate_model(tmp_path, scenes.table("vqa"), regions=scenes.store, task="vqa")
