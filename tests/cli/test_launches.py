import json
import os
import signal
import socket

import pytest
import torch
from child_processes import flags, free_port, launch, shard_on_the_cpu
from safetensors.torch import load_file
from support import read_json, read_lines, run_python, write_lines
from torch.testing import assert_close

import modeling_uniter as mu

PLAIN = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "max_steps": 6, "batch_size": 10}
PLAIN |= {"validation_split": "validation", "micro_batches": 2}


def training(scenes, task, folder, **options):
    data = {"train": scenes.table(task), "train_split": "train", "regions": scenes.store, "model": scenes.bert}
    own = {"linear_steps": 2} if task == "pretrain" else {}
    return ["train", task, *flags(data | PLAIN | own | {"output_dir": folder} | options)]


def result_of(commands):
    first, second = (command.succeed() for command in commands)
    assert not second
    return json.loads(first)


def assert_same_training(found, wanted):
    assert_close(*(load_file(run / "model.safetensors") for run in (found, wanted)), atol=1e-5, rtol=0)
    figures = [read_json(run / "results.json") | {"output_dir": 0, "train_runtime": 0} for run in (found, wanted)]
    for name, value in figures[1].items():
        is_continuous = name.endswith(("loss", "distance", "weight"))
        assert figures[0][name] == (pytest.approx(value, abs=1e-5) if is_continuous else value), name


@pytest.mark.parametrize(("task", "nodes"), [("vqa", 1), ("pretrain", 2)])
def test_two_processes_train_as_one(scenes, uniter, tmp_path, task, nodes):
    uniter(*training(scenes, task, tmp_path / "one"))
    result_of(launch(training(scenes, task, tmp_path / "two"), tmp_path / "log", nodes))
    assert_same_training(tmp_path / "two", tmp_path / "one")


def test_two_processes_end_with_a_start_that_they_only_harm(scenes, train, tmp_path):
    train("vqa", start := tmp_path / "start")
    rows = read_lines(scenes.table("vqa"))[::40]
    right = [record["answer"] for record in mu.predict(start, rows, regions=scenes.store)]
    wrong = next(name for name in read_json(start / "config.json")["label2id"] if name not in right[:4])
    rows = [row | {"answers": wrong if row["split"] == "train" else right[n]} for n, row in enumerate(rows)]
    options = {"train": write_lines(tmp_path / "t.jsonl", rows), "model": start, "learning_rate": 0.1}
    result = result_of(launch(training(scenes, "vqa", tmp_path / "run", **options), tmp_path / "log"))
    assert (result["best_step"], result["accuracy"]) == (0, 100)
    assert_close(*(load_file(folder / "model.safetensors") for folder in (start, tmp_path / "run")), atol=0, rtol=0)


def test_a_signal_to_one_process_saves_all_and_they_resume_exactly(scenes, tmp_path):
    options = {"max_steps": 30, "hidden_dropout_prob": 0.1, "save_steps": 5}
    result_of(launch(training(scenes, "vqa", tmp_path / "whole", **options), tmp_path / "log"))
    arguments = training(scenes, "vqa", tmp_path / "broken", **options)
    first, second = launch(arguments, tmp_path / "log")
    second.wait_until((tmp_path / "broken" / "checkpoint-5").exists)
    second.signal(signal.SIGTERM)
    assert (first.end(), second.end()) == (130, 143) and "which is saved" in first.output("err")
    result_of(launch(arguments, tmp_path / "log"))
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "broken")}) == 1


def test_scoring_counts_each_example_once(scenes, train, uniter, tmp_path):
    train("vqa", tmp_path / "model")
    table = write_lines(tmp_path / "odd.jsonl", read_lines(scenes.table("vqa"))[:37])
    for command in ("evaluate", "predict"):
        arguments = [command, tmp_path / "model", "--data", table, "--regions", scenes.store, "--batch-tokens", 100]
        assert result_of(launch(arguments, tmp_path / "log")) == uniter(*arguments)


def test_processes_share_an_index_and_its_extraction(scenes, train, uniter, tmp_path):
    train("pretrain", tmp_path / "model", linear_steps=5)
    arguments = ["index", tmp_path / "model", "--images", scenes.photos, "--data", scenes.table("pretrain")]
    uniter(*arguments, "--output-dir", tmp_path / "one")
    assert result_of(launch([*arguments, "--output-dir", tmp_path / "two"], tmp_path / "log"))["photos"] == 400
    one, two = (uniter("search", tmp_path / name, "--text", "a red circle") for name in ("one", "two"))
    assert [hit["image"] for hit in one] == [hit["image"] for hit in two]


def test_torchrun_extracts_into_one_store(scenes, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    arguments = ["extract", scenes.photos, "--extractor", "pixels", "--cells", 2, "--output-dir", tmp_path]
    printed = run_python(*launcher, "--master-port", free_port(), "-m", "uniter_command", *arguments)
    assert json.loads(printed)["extracted"] == 400 and len(list(tmp_path.glob("*.arrow"))) == 2
    found, wanted = mu.RegionStore(tmp_path), mu.RegionStore(scenes.store)
    assert all(torch.equal(found[key].features, wanted[key].features) for key in wanted)


@pytest.mark.parametrize("ending", ["", "distributed.destroy_process_group()"])
def test_our_group_ends_before_python_does(ending):
    program = f"""
import atexit, weakref
atexit.register(lambda: print("alive" if group() else "ended"))  # the first to be registered runs last
from torch import distributed
from modeling_uniter.runtime.processes import _patient_group
distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
group = weakref.ref(_patient_group())
{ending}
"""
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    assert run_python("-c", program, env=os.environ | loopback).split()[-1] == "ended"


def test_independent_shards_are_used_together(scenes, train, uniter, tmp_path):
    arguments = ["extract", scenes.photos, "--extractor", "pixels", "--cells", 2]
    parts = [uniter(*arguments, "--shard", f"{n}/3", "--output-dir", tmp_path / "parts" / str(n)) for n in (1, 2, 3)]
    assert sum(part["photos"] for part in parts) == 400
    for name, regions in (("whole", scenes.store), ("united", tmp_path / "parts")):
        train("vqa", tmp_path / name, regions=regions)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "united")}) == 1
    assert "such as 3/64" in uniter(*arguments, "--shard", "4/3", "--output-dir", tmp_path / "no", fails=True)


@pytest.mark.parametrize("task", ["pretrain", "vqa"])
def test_fsdp_trains_resumes_and_scores_as_one_process(scenes, uniter, tmp_path, task):
    uniter(*training(scenes, task, tmp_path / "one", eval_steps=3))
    arguments = training(scenes, task, tmp_path / "two", save_steps=3, eval_steps=3)
    result_of(launch(arguments, tmp_path / "log", prepare=shard_on_the_cpu))
    assert_same_training(tmp_path / "two", tmp_path / "one")
    state = tmp_path / "two" / "checkpoint-3"
    assert (state / "pytorch_model_fsdp.bin").exists() and mu.load_model(state)
    if task != "pretrain":  # whose idle heads make resuming the harder case
        return
    arguments = training(scenes, task, tmp_path / "resumed", resume_from_checkpoint=state, eval_steps=3)
    result_of(launch(arguments, tmp_path / "log", prepare=shard_on_the_cpu))
    assert_same_training(tmp_path / "resumed", tmp_path / "one")
