"""Training that is killed, signalled or short of disk, and then repeated."""

import os
import random
import shutil
import signal
import time
from functools import partial

import pytest
from child_processes import Command, flags, limit_file_size
from support import interrupted_after, read_json, read_lines, write_lines

import modeling_uniter as mu
from modeling_uniter.runtime.files import sole_writer

KILLS = int(os.environ.get("UNITER_TEST_KILLS", 2))
RUN = {"max_steps": 24, "batch_tokens": 200, "micro_batches": 2, "save_steps": 4, "save_total_limit": 1}


def training(scenes, folder, **options):
    data = {"train": scenes.table("pretrain"), "train_split": "train", "regions": scenes.store, "model": scenes.bert}
    return ["train", "pretrain", *flags(data | RUN | {"linear_steps": 2, "output_dir": folder} | options)]


@pytest.fixture(scope="module")
def unbroken(scenes, tmp_path_factory):
    """Its folder, and the seconds from its first write to its end."""
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    command = Command(training(scenes, folder), folder.parent / "log")
    command.wait_until((folder / "run.json").exists)
    start = time.monotonic()
    command.succeed()
    return folder, time.monotonic() - start


def assert_same_run(folder, unbroken):
    assert (folder / "model.safetensors").read_bytes() == (unbroken[0] / "model.safetensors").read_bytes()
    found, wanted = (read_json(run / "results.json") for run in (folder, unbroken[0]))
    assert found["train_loss"] == pytest.approx(wanted["train_loss"], rel=1e-5)
    assert not list(folder.glob(".uniter-draft*"))


@pytest.mark.parametrize("seed", range(KILLS))
def test_training_killed_at_any_moment_ends_bit_identical(scenes, unbroken, tmp_path, seed):
    folder, rng = tmp_path / "run", random.Random(seed)
    command = Command(training(scenes, folder), tmp_path / "log")
    command.wait_until((folder / "run.json").exists)
    time.sleep(rng.uniform(0, unbroken[1] * (0.5 if seed % 3 == 0 else 1)))
    if seed % 3 == 0:  # while saving
        command.wait_until(lambda: any(folder.glob(".uniter-draft*")) or (folder / "results.json").exists())
        time.sleep(rng.uniform(0, 0.03))
    command.signal(signal.SIGKILL)
    command.end()
    Command(training(scenes, folder), tmp_path / "log").succeed()
    assert_same_run(folder, unbroken)


@pytest.mark.parametrize(("number", "status", "workers"), [(signal.SIGTERM, 143, 1), (signal.SIGINT, 130, 0)])
def test_a_signal_saves_first(scenes, unbroken, tmp_path, number, status, workers):
    arguments = training(scenes, tmp_path / "run", save_strategy="no", dataloader_num_workers=workers, logging_steps=1)
    command = Command(arguments, tmp_path / "log")
    command.wait_until(lambda: (tmp_path / "run" / "run.json").exists() and "grad_norm" in command.output("err"))
    command.signal(number)
    assert command.end() == status and "Traceback" not in command.output("err")
    (state,) = (tmp_path / "run").glob("checkpoint-*")
    command = Command(arguments, tmp_path / "log")
    command.succeed()
    assert f"Resuming from {state}" in command.output("err")
    assert_same_run(tmp_path / "run", unbroken)


def test_a_full_disk_leaves_the_last_state(scenes, unbroken, tmp_path):
    folder = tmp_path / "run"
    command = Command(training(scenes, folder), tmp_path / "log")
    command.wait_until(lambda: any(folder.glob("checkpoint-*")))
    command.signal(signal.SIGTERM)
    command.end()
    states = list(folder.glob("checkpoint-*"))
    for too_large in ("model.safetensors", "optimizer.pt"):
        limit = partial(limit_file_size, (states[0] / too_large).stat().st_size - 5000)
        command = Command(training(scenes, folder), tmp_path / "log", prepare=limit)
        assert (
            command.end() == 1 and "disk is full" in command.output("err") and "Traceback" not in command.output("err")
        )
        assert list(folder.glob("checkpoint-*")) == states
    Command(training(scenes, folder), tmp_path / "log").succeed()
    assert_same_run(folder, unbroken)


def test_a_finished_run_is_returned_and_never_replaced_unasked(scenes, unbroken, uniter, tmp_path):
    folder = shutil.copytree(unbroken[0], tmp_path / "run")
    written = (folder / "model.safetensors").stat().st_mtime_ns
    assert uniter(*training(scenes, folder, logging_steps=7)) == read_json(folder / "results.json")
    assert "in --learning-rate" in uniter(*training(scenes, folder, learning_rate=0.1), fails=True)
    rows = read_lines(scenes.table("pretrain"))
    other = write_lines(tmp_path / "other.jsonl", [rows[0] | {"text": "a red circle"}, *rows[1:]])
    assert "in the training data" in uniter(*training(scenes, folder, train=other), fails=True)
    for state in ("true", folder / "checkpoint-24"):
        assert "other data" in uniter(*training(scenes, folder, train=other, resume_from_checkpoint=state), fails=True)
    with sole_writer(folder):
        assert "Another process" in uniter(*training(scenes, folder), "--overwrite", fails=True)
    assert (folder / "model.safetensors").stat().st_mtime_ns == written
    assert uniter(*training(scenes, folder, max_steps=26, resume_from_checkpoint="true"))["steps"] == 26


@pytest.mark.parametrize("name", ["optimizer.pt", "model.safetensors", "trainer_state.json", "rng_state.pth"])
def test_a_truncated_state_is_named(scenes, unbroken, uniter, tmp_path, name):
    state = shutil.copytree(unbroken[0] / "checkpoint-24", tmp_path / "state")
    os.truncate(state / name, (state / name).stat().st_size // 2)
    message = uniter(*training(scenes, tmp_path / "run", resume_from_checkpoint=state), fails=True)
    assert f"{name} is missing or truncated" in message


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "processor_config.json"])
def test_a_truncated_checkpoint_is_reported(unbroken, tmp_path, name):
    folder = shutil.copytree(unbroken[0] / "checkpoint-24", tmp_path / "model")
    os.truncate(folder / name, (folder / name).stat().st_size // 2)
    with pytest.raises(ValueError, match="truncated"):
        mu.load_model(folder)


def test_a_damaged_state_is_passed_over_and_written_again(train, tmp_path):
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    train("vqa", tmp_path, **options)
    weights = (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / "results.json").unlink()
    os.truncate(tmp_path / "checkpoint-4" / "optimizer.pt", 100)
    train("vqa", tmp_path, **options)
    assert (tmp_path / "model.safetensors").read_bytes() == weights
    assert (tmp_path / "checkpoint-4" / "optimizer.pt").stat().st_size > 100


def test_a_state_without_its_record_resumes_exactly_and_so_do_its_successors(train, tmp_path):
    options = {"max_steps": 12, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 12}
    train("pretrain", tmp_path / "whole", **options)
    (tmp_path / "whole/checkpoint-8/resume.json").unlink()
    for name, state in (("bare", "whole/checkpoint-8"), ("later", "bare/checkpoint-9")):
        train("pretrain", tmp_path / name, **options, resume_from_checkpoint=str(tmp_path / state))
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "bare", "later")}) == 1


def test_resuming_keeps_the_best_weights_and_adapters(train, tmp_path):
    options = {"validation_fraction": 0.05, "eval_steps": 2, "max_steps": 8, "lora": True}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True}  # so the best is an early one
    whole = train("vqa", tmp_path / "whole", **options)
    assert whole["best_step"] < 5
    with interrupted_after(4):
        train("vqa", tmp_path / "broken", **options)
    assert (tmp_path / "broken" / "checkpoint-5").exists()
    with pytest.raises(ValueError, match="is unfinished"):
        mu.load_model(tmp_path / "broken")
    assert train("vqa", tmp_path / "broken", **options)["loss"] == whole["loss"]
    assert len({(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("whole", "broken")}) == 1


def test_a_nan_loss_names_its_batch_and_saves_nothing(train, tmp_path):
    with pytest.raises(ValueError, match=r"loss is (nan|inf) at update \d, in the batch of .*vqa.jsonl, rows \d+, \d+"):
        train("vqa", tmp_path, learning_rate=1e30)
    with pytest.raises(ValueError, match="no longer finite"):
        train("vqa", tmp_path, learning_rate=1e300, max_steps=1, warmup_steps=0)
    assert not list(tmp_path.glob("*.safetensors"))
