import csv

import evaluate
import numpy as np
import pytest
from sklearn import metrics
from support import read_json, read_lines, shared

from modeling_uniter import get_metric
from modeling_uniter.tasks.referring import box_iou
from modeling_uniter.tasks.registry import TASKS
from modeling_uniter.tasks.vqa import answer_accuracy, normalise_answer


def scorer_file(name):
    path = shared(f"reference/scorers/{name}")
    return read_json(path) if name.endswith(".json") else list(csv.reader(path.read_text().splitlines()))


@pytest.mark.parametrize("task", TASKS)
def test_metrics_are_evaluate_metrics(task):
    assert isinstance(get_metric(task), evaluate.Metric)


@pytest.mark.parametrize("by_type", [False, True])
def test_vqa_equals_the_official_scorer(by_type):
    golden = scorer_file("vqa_golden_by_type.json" if by_type else "vqa_golden.json")
    path = shared(golden["annotations"].removeprefix("shared/"))
    annotations = {row["question_id"]: row for row in (read_json(path)["annotations"] if by_type else read_lines(path))}
    rows = [annotations[identifier] for identifier in golden["question_ids"]]
    answers = [[entry["answer"] for entry in row["answers"]] for row in rows]
    for case in golden["sets"].values():
        expected, predictions = case["current"], case["predictions"]
        assert [100 * s for s in map(answer_accuracy, predictions, answers)] == pytest.approx(expected["per_question"])
        for kind in ("answer_type", "question_type") if by_type else (None,):
            groups = kind and [row[kind] for row in rows]
            result = get_metric("vqa").compute(predictions=predictions, references=answers, groups=groups)
            parts = {f"accuracy_{name}": value for name, value in expected[f"per_{kind}"].items()} if kind else {}
            assert result == {"accuracy": expected["overall"]} | parts


def test_vqa_edge_cases():
    cases = scorer_file("vqa_edge_cases.json")
    assert [normalise_answer(case["input"]) for case in cases["normalised"]] == [
        c["output"] for c in cases["normalised"]
    ]
    for case in cases["scored"]:
        assert 100 * answer_accuracy(case["prediction"], case["answers"]) == pytest.approx(case["current"]), case


def test_nlvr2_equals_the_official_scorer():
    predicted, golden = dict(scorer_file("nlvr2_predictions.csv")), scorer_file("nlvr2_golden.json")
    rows = read_lines(shared("data/formats/nlvr2/dev.json"))
    result = get_metric("nlvr2").compute(
        predictions=[int(predicted[row["identifier"]].lower() == "true") for row in rows],
        references=[int(row["label"] == "True") for row in rows],
        identifiers=[row["identifier"] for row in rows],
    )
    assert result == pytest.approx({name: 100 * golden[name] for name in ("accuracy", "consistency")})


def test_vcr_equals_the_official_scorer():
    golden = scorer_file("vcr_golden.json")
    scores = {row[0]: np.array(row[1:], float).reshape(5, 4).tolist() for row in scorer_file("vcr_predictions.csv")[1:]}
    rows = [(scores[row["annot_id"]], row) for row in golden["rows"]]
    result = get_metric("vcr").compute(
        predictions=[{"answer_scores": blocks[0], "rationale_scores": blocks[1:]} for blocks, _ in rows],
        references=[{"label": row["answer_label"], "rationale_label": row["rationale_label"]} for _, row in rows],
    )
    assert result == pytest.approx({name: 100 * golden[name] for name in ("q_a", "qa_r", "q_ar")})


def test_recall_and_iou_equal_the_reference():
    numbers = read_json(shared("reference/parity/numbers.json"))
    case = numbers["retrieval_metrics"]
    result = get_metric("retrieval").compute(predictions=case["scores_text_by_image"], references=case["image_of_text"])
    for name, value in result.items():
        theirs = name.replace("image", "img").replace("text", "txt").replace("mean_recall", "r_mean")
        assert value == pytest.approx(100 * case["correct"][theirs])
    for pair in numbers["box_iou_xywh"]:
        first, second = ([x, y, x + width, y + height] for x, y, width, height in (pair["a"], pair["b"]))
        assert box_iou(first, second) == pytest.approx(pair["iou"])


def test_equal_scores_give_chance_recall():
    result = get_metric("retrieval").compute(predictions=np.zeros((20, 20)), references=range(20))
    assert (result["image_r1"], result["text_r5"]) == (5, 25)


@pytest.mark.parametrize("several", [False, True])
def test_classification_equals_scikit_learn(several):
    rng = np.random.default_rng(0)
    scores = rng.dirichlet([1, 1, 1], 200)
    truth = rng.integers(0, 2, (200, 3)).astype(float) if several else rng.integers(0, 3, 200)
    chosen = scores > 0.5 if several else scores.argmax(1)
    expected = {
        "accuracy": metrics.accuracy_score(truth, chosen),
        "macro_f1": metrics.f1_score(truth, chosen, average="macro"),
        "auroc": metrics.roc_auc_score(truth, scores, multi_class="ovr"),
    }
    result = get_metric("classification").compute(predictions=scores.tolist(), references=truth.tolist())
    assert result == pytest.approx({name: 100 * value for name, value in expected.items()})


@pytest.mark.parametrize(
    ("predictions", "references"), [([0, 1], [0, 0]), (np.array([2, 1]), [2, 2]), (["a", "b"], ["a", "a"])]
)
def test_classes_on_both_sides_give_accuracy(predictions, references):
    metric = get_metric("classification")
    expected = pytest.approx({"accuracy": 50, "macro_f1": 100 / 3})
    assert metric.compute(predictions=predictions, references=references) == expected
    metric.add_batch(predictions=predictions, references=references)
    assert metric.compute() == expected


def test_floats_give_the_errors_of_regression():
    result = get_metric("classification").compute(predictions=[1.0, 2.0, 6.0], references=[1, 2, 3])
    assert result == pytest.approx({"mse": 3, "mae": 1, "pearson": 100 * 5 / 28**0.5, "spearman": 100})


def test_classes_that_never_occur_do_not_count():
    compute = get_metric("classification").compute
    perfect = {"accuracy": 100, "macro_f1": 100, "auroc": 100}
    assert compute(predictions=[[0.9, 0.1, 0.0], [0.2, 0.8, 0.0]], references=[0, 1]) == perfect
    assert get_metric("classification").compute(predictions=[[0.9], [0.2]], references=[[1], [0]]) == perfect
