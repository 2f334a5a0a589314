import re
import runpy

import pytest
import yaml
from support import ROOT, read_json
from transformers import BertForMaskedLM

import modeling_uniter as mu
from modeling_uniter.ablation import run as scene_study
from modeling_uniter.ablation.run import FINDINGS, ROWS, Study, adopt_report, summarise, write_report
from modeling_uniter.runtime.errors import UserError
from modeling_uniter.runtime.files import RECORD, OwnedFolder
from modeling_uniter.tasks.pretrain import OBJECTIVES
from modeling_uniter.training.demo import save_tiny_bert


@pytest.fixture
def write_study(tmp_path):
    """A small project in `project/`, whose study names its files from there."""
    folder = mu.draw_scenes(tmp_path / "project", 10)
    mu.extract_regions(folder / "photos", folder / "store", mu.load_extractor("pixels", cells=2))
    save_tiny_bert(folder, folder / "bert", layers=1)

    def write(steps=2, **changes):
        quick = {"extends": None, "max_steps": steps, "batch_size": 4, "save_strategy": "no"}
        train, held_out = ([{"table": "vqa.jsonl", "split": name}] for name in ("train", "validation"))
        study = {"model": "bert", "regions": "store", "pretrain": quick, "in_domain": [{"table": "pretrain.jsonl"}]}
        study |= {"vqa": quick | {"corpora": train, "validation_sets": held_out}}
        (folder / "study.yaml").write_text(yaml.safe_dump(study | changes))
        return folder / "study.yaml"

    return write


def test_a_study_resumes_after_a_move_and_reports(uniter, write_study, tmp_path):
    def ablate(folder, *rows):
        return uniter("ablate", folder / "study.yaml", "--output-dir", folder / "out", "--seeds", 1, "--rows", *rows)

    first = ablate(write_study().parent, "none")
    folder = (tmp_path / "project").rename(tmp_path / "moved")
    finished = (weights := folder / "out/seed-1/untrained/vqa/model/model.safetensors").stat().st_mtime_ns
    summary = ablate(folder, "MLM_ITM", "none")
    assert weights.stat().st_mtime_ns == finished and summary["rows"]["none"] == first["rows"]["none"]
    accuracy = read_json(folder / "out/seed-1/mlm-itm/vqa/model/results.json")["accuracy"]
    assert summary["rows"]["mlm-itm"]["meta_sum"]["seeds"] == [accuracy]
    assert "| mlm-itm | " in (folder / "out/ablation.md").read_text("utf-8")
    assert (folder / "out/ablation.png").read_bytes().startswith(b"\x89PNG")


def test_a_changed_study_is_refused(write_study, tmp_path):
    folder = write_study().parent

    def ablate():
        return mu.run_ablation(folder / "study.yaml", tmp_path / "out", rows=["none"], seeds=[0])

    def refused(cause):
        with pytest.raises(UserError, match=f"other settings or data: it differs in .*{cause}"):
            ablate()

    ablate()
    write_study(steps=3)
    refused("--max-steps")
    write_study()
    config = BertForMaskedLM.from_pretrained(folder / "bert").config
    config.num_hidden_layers = 2
    BertForMaskedLM(config).save_pretrained(folder / "bert")
    refused("the starting model")


def test_a_report_without_a_record_is_replaced_unless_it_was_edited(tmp_path):
    summary = summarise({"none": [{"vqa": 1.0}]}, [0])
    for edit in ("", "My notes."):
        write_report(summary, OwnedFolder(folder := tmp_path / f"out{len(edit)}", "ablate"))
        (folder / RECORD).unlink()
        (folder / "ablation.md").write_bytes((folder / "ablation.md").read_bytes() + edit.encode())
        adopt_report(again := OwnedFolder(folder, "ablate"))
        assert again.owns("ablation.json") and again.owns("ablation.md") == (not edit)


@pytest.mark.parametrize(
    ("changes", "rows", "message"),
    [
        ({}, ["vcr-both"], "needs an entry for vcr-pretrain and vcr"),
        ({}, ["best"], "There is no row 'best'"),
        ({"vqaa": {}}, None, "there is no option `vqaa`"),
        ({"in_domain": "pretrain.jsonl"}, None, "`in_domain` cannot be"),
        ({"vqa": {"max_steps": 1}}, None, "`vqa` needs `corpora`"),
        ({}, ["mlm-itm", "full"], r"mrc_kl needs class probabilities.*cannot run: full\..*--rows mlm-itm\."),
        ({"rows": {"full": {}}}, None, "not taken"),
        ({"rows": {"../up": {}}}, None, "not taken"),
        ({"rows": {"mine": {"against": "nobody"}}}, None, "another row"),
        ({"rows": {"mine": {"foils": {}}}}, None, "does not score foils"),
        ({"rows": {"mine": {"pretrain": {"objectives": "unknown"}}}}, None, "no objective 'unknown'"),
    ],
)
def test_a_mistake_shows_before_any_training(write_study, tmp_path, changes, rows, message):
    with pytest.raises(UserError, match=message):
        mu.run_ablation(write_study(**changes), tmp_path / "out", rows=rows)
    assert not (tmp_path / "out").exists()


def test_verdicts_by_hand():
    def verdict(better, worse):
        scores = {"full": better, "no-wra": worse}
        runs = {name: [{"vqa": value, "nlvr2": 50} for value in values] for name, values in scores.items()}
        summary = summarise(runs, [0, 1, 2])
        return summary["findings"][0]["verdict"], summary["rows"]["full"]["meta_sum"]["mean"]

    # Gains of deviation 1 over three seeds must exceed 4.303 / √3 = 2.48.
    assert verdict([11.6, 22.6, 33.6], [10, 20, 30]) == ("shows", pytest.approx(72.6))
    assert verdict([11.4, 22.4, 33.4], [10, 20, 30])[0] == "not shown"
    assert verdict([10, 20, 30], [11.6, 22.6, 33.6])[0] == "reversed"
    assert verdict([90], [10])[0] == "needs more seeds"


def test_the_scenes_have_data_for_every_row(tmp_path, monkeypatch):
    monkeypatch.setattr(scene_study, "SCENE_COUNT", 20)
    monkeypatch.setattr(scene_study, "TEXT_STEPS", 2)
    study = Study.read(scene_study.prepare_scene_study(OwnedFolder(tmp_path, "ablate")))
    assert study.choose_rows(None) == list(ROWS) and mu.RegionStore(tmp_path / "in_domain/store").num_classes == 4
    assert all(ROWS[better].paper > ROWS[worse].paper for _, better, worse in FINDINGS)
    joint, conditional = (study.recipe(ROWS[name].stages[0], scored=False) for name in ("joint-masking", "no-wra"))
    assert joint == conditional | {"joint_masking": True} and joint["load_best_model_at_end"] is False
    assert "full" in Study.read(ROOT / "benchmarks/sample_study.yaml").choose_rows(None)


def test_rows_of_ones_own_with_another_store_and_any_task(write_study, tmp_path):
    project = write_study().parent
    mu.extract_regions(project / "photos", project / "finer", mu.load_extractor("pixels", cells=3))
    foils = yaml.safe_load(write_study().read_text().replace("vqa.jsonl", "foils.jsonl"))["vqa"]
    rows = {"Finer_Grid": {"regions": "finer", "against": "text-only", "foils": {"max-steps": 1}}}
    rows["mine"] = {"pretrain": {"objectives": "mlm=1,itc=1"}, "against": "finer-grid"}
    summary = mu.run_ablation(write_study(foils=foils, tasks=["foils"], rows=rows), out := tmp_path / "out", seeds=[0])
    assert {name: list(figures) for name, figures in summary["rows"].items()} == {
        name: ["meta_sum", "foils"] for name in ("text-only", "finer-grid", "mine")
    }
    assert [(gain["rows"], gain["paper"]) for gain in summary["findings"]] == [
        (["finer-grid", "text-only"], None),
        (["mine", "finer-grid"], None),
    ]
    finer = out / "seed-0/finer-grid/foils/model"
    assert read_json(finer / "results.json")["steps"] == 1 and mu.load_model(finer)[1].extractor["cells"] == 3
    assert (
        "finer-grid & " in (out / "ablation.tex").read_text() and ",mine,foils," in (out / "ablation.csv").read_text()
    )


def test_the_example_study_ends_in_a_latex_table(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(scene_study, "SCENE_COUNT", 20)
    monkeypatch.setattr(scene_study, "TEXT_STEPS", 1)
    tiny = {"pretrain": {"max_steps": 8, "batch_size": 4}, "referring": {"max_steps": 1}, "vqa": {"max_steps": 1}}
    study = yaml.safe_load((ROOT / "examples/study/study.yaml").read_text()) | tiny
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(study))
    monkeypatch.setattr("sys.argv", ["run_study.py", str(tmp_path / "out"), str(tmp_path / "tiny.yaml")])
    monkeypatch.setattr(OBJECTIVES, "_entries", dict(OBJECTIVES))
    runpy.run_path(str(ROOT / "examples/study/run_study.py"), run_name="__main__")
    assert re.search(r"with-mirror & [\d.]+ \$\\pm\$.*with-mirror beats full", capsys.readouterr().out, re.S)
    logs = (read_json(file)["log_history"] for file in tmp_path.glob("out/seed-*/with-mirror/model/trainer_state.json"))
    assert any("mirror" in name for log in logs for entry in log for name in entry)
