import pytest
import yaml
from support import ROOT, read_json

import modeling_uniter as mu
from modeling_uniter.ablation import run, scene_study
from modeling_uniter.ablation.report import summarise
from modeling_uniter.ablation.rows import FINDINGS, ROWS
from modeling_uniter.ablation.study import Study


@pytest.fixture
def write_study(scenes, tmp_path):
    def write(steps=2, **changes):
        quick = {"extends": None, "max_steps": steps, "batch_size": 4, "save_strategy": "no"}
        train, held_out = ([{"table": str(scenes.table("vqa")), "split": name}] for name in ("train", "validation"))
        study = {"model": str(scenes.bert), "regions": str(scenes.store), "pretrain": quick}
        study |= {"in_domain": [{"table": str(scenes.table("pretrain"))}]}
        study |= {"vqa": quick | {"corpora": train, "validation_sets": held_out}}
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(study | changes))
        return tmp_path / "study.yaml"

    return write


def test_a_study_resumes_and_reports(uniter, write_study, tmp_path, monkeypatch):
    command = ("ablate", write_study(), "--output-dir", tmp_path / "out", "--seeds", 0, 1, "--rows")
    first = uniter(*command, "none")
    trained, train_model = [], run.train_model
    monkeypatch.setattr(run, "train_model", lambda task, **rest: trained.append(task) or train_model(task, **rest))
    summary = uniter(*command, "MLM_ITM", "none")
    assert trained == ["pretrain", "vqa"] * 2 and summary["rows"]["none"] == first["rows"]["none"]
    accuracy = read_json(tmp_path / "out/seed-1/mlm-itm/vqa/model/results.json")["accuracy"]
    assert summary["rows"]["mlm-itm"]["meta_sum"]["seeds"][1] == accuracy
    assert "| mlm-itm | " in (tmp_path / "out/ablation.md").read_text()
    assert (tmp_path / "out/ablation.png").read_bytes().startswith(b"\x89PNG")
    write_study(steps=3)
    assert "was run with other settings" in uniter(*command, "none", fails=True)


@pytest.mark.parametrize(
    ("changes", "rows", "message"),
    [
        ({}, ["vcr-both"], "needs an entry for vcr-pretrain and vcr"),
        ({}, ["best"], "There is no row 'best'"),
        ({"vqaa": {}}, None, "there is no entry `vqaa`"),
        ({"vqa": {"max_steps": 1}}, None, "`vqa` needs `corpora`"),
    ],
)
def test_a_mistake_shows_before_any_training(write_study, tmp_path, changes, rows, message):
    with pytest.raises(ValueError, match=message):
        mu.run_ablation(write_study(**changes), tmp_path / "out", rows=rows)
    assert not (tmp_path / "out").exists()


def test_verdicts_by_hand():
    def verdict(better, worse):
        scores = {"full": better, "no-wra": worse}
        summary = summarise({name: [{"vqa": value, "nlvr2": 50} for value in runs] for name, runs in scores.items()})
        return summary["findings"][0]["verdict"], summary["rows"]["full"]["meta_sum"]["mean"]

    # Gains of deviation 1 over three seeds must exceed 4.303 / √3 = 2.48.
    assert verdict([11.6, 22.6, 33.6], [10, 20, 30]) == ("shows", pytest.approx(72.6))
    assert verdict([11.4, 22.4, 33.4], [10, 20, 30])[0] == "not shown"
    assert verdict([10, 20, 30], [11.6, 22.6, 33.6])[0] == "reversed"
    assert verdict([90], [10])[0] == "needs more seeds"


def test_the_scenes_have_data_for_every_row(tmp_path, monkeypatch):
    monkeypatch.setattr(scene_study, "SCENES", 20)
    monkeypatch.setattr(scene_study, "TEXT_STEPS", 2)
    study = Study.read(scene_study.prepare_scene_study(tmp_path))
    assert study.choose_rows(None) == list(ROWS) and mu.RegionStore(tmp_path / "in_domain/store").num_classes == 4
    assert all(ROWS[better].paper > ROWS[worse].paper for _, better, worse in FINDINGS)
    joint, conditional = (study.recipe(ROWS[name].stages[0], scored=False) for name in ("joint-masking", "no-wra"))
    assert joint == conditional | {"joint_masking": True}
    assert "full" in Study.read(ROOT / "benchmarks/sample_study.yaml").choose_rows(None)
