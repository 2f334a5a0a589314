"""The page of mistakes, and the interval between two models."""

import numpy as np
import pytest
from support import read_lines

import modeling_uniter as mu
from modeling_uniter.inference import evaluating
from modeling_uniter.inference.evaluating import paired_difference
from modeling_uniter.tasks.registry import TASKS
from modeling_uniter.tasks.task import by_agreement

MARKUP = "<script>alert(1)</script>"
WITH_CLASSES = ("classification", "entailment", "nlvr2", "vqa")


@pytest.mark.parametrize("task", TASKS)
def test_every_task_has_a_page_and_an_interval(task, train, scenes, page, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluating, "RESAMPLES", 50)
    for seed in (0, 1):
        train(task, tmp_path / str(seed), seed=seed, max_steps=1)
    rows = [row | {"shelf": [MARKUP, "b"][n % 2]} for n, row in enumerate(read_lines(scenes.table(task))[:40])]
    given = {"data": rows, "regions": scenes.store, "split": "all"}
    plain, other = (mu.evaluate_model(tmp_path / name, **given) for name in "01")
    found = mu.evaluate_model(
        tmp_path / "0", **given, group_by="shelf", html=tmp_path / "p.html", against=tmp_path / "1"
    )
    assert found.items() >= plain.items() and found["against"].items() >= other.items() and found["difference"]
    for name, interval in found["difference"].items():
        assert interval["value"] == pytest.approx(found[name] - found["against"][name], abs=0.011)
        assert interval["low"] <= interval["high"]
    page.goto((tmp_path / "p.html").as_uri())
    assert page.get_by_role("rowheader", name=MARKUP).count() == 1
    assert (
        page.get_by_text("Confusion matrix").count() == page.get_by_text("By class").count() == (task in WITH_CLASSES)
    )
    mistakes = page.locator(".cards li").count()
    assert mistakes or task.endswith("pretrain")
    assert page.locator(".cards img").count() == mistakes * (2 if task in ("nlvr2", "retrieval") else 1)
    assert page.locator(".cards .box").count() == mistakes * (2 if task in ("referring", "retrieval") else 0)


@pytest.mark.parametrize("labels", [[["a"], ["a", "b"], []], [0.5, 1.5, 4.0], ["a", "b", MARKUP]])
def test_the_page_counts_the_mistakes_that_predict_shows(train, scenes, page, tmp_path, labels):
    rows = [{"image": (scenes.photos / f"{n:05}.png").read_bytes(), "label": labels[n % 3]} for n in range(12)]
    train("classification", tmp_path, train=rows, train_split=None, regions=None, extractor="pixels")
    mu.evaluate_model(tmp_path, rows, html=tmp_path / "p.html")
    records = mu.predict(tmp_path, rows)
    wrong = sum(one.get("value", one["label"]) != row["label"] for one, row in zip(records, rows, strict=True))
    page.goto((tmp_path / "p.html").as_uri())
    assert page.locator(".cards img").count() == wrong
    confidence = [float(text.split()[-1]) for text in page.get_by_text("confidence: ").all_inner_texts()]
    assert confidence == sorted(confidence, reverse=True)
    if isinstance(labels[0], str):
        assert sum(map(int, page.locator("td.wrong").all_inner_texts())) == wrong


def test_copies_of_a_row_do_not_narrow_the_interval():
    first, second = np.random.default_rng(0).random((2, 100)) < [[0.7], [0.6]]

    def interval(copies):
        judged = (by_agreement(side.repeat(copies), [True] * 100 * copies, []) for side in (first, second))
        return paired_difference(*judged, np.arange(100).repeat(copies))["accuracy"]

    error = 100 * (first * 1.0 - second).std() / 10
    assert interval(9) == pytest.approx(interval(1))
    assert interval(1)["high"] - interval(1)["low"] == pytest.approx(2 * 1.96 * error, rel=0.15)
