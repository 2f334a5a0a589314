"""Every command that writes: beside a user's files of the very names that it writes, and killed while it writes."""

import base64
import json
import shutil
import signal
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import yaml
from child_processes import Command, shorten_and_die, shorten_work
from support import ROOT, detected_store, read_lines, write_lines
from synthetic_backbones import SAVERS
from transformers import AutoTokenizer

import modeling_uniter as mu
import uniter_command

QUICK = "--max-steps 2 --batch-size 4"
WRITERS = {
    "demo": "--max-steps 2 --output-dir OUT",
    "extract": "IN/scenes/photos --extractor pixels --output-dir OUT",
    "describe": "--regions IN/detected --output-dir OUT",
    "train": f"vqa --model IN/model --train IN/questions.jsonl --regions IN/store {QUICK} --save-steps 1 --output-dir OUT",  # noqa: E501
    "predict": "IN/vqa --data IN/questions.jsonl --regions IN/store --output OUT/answers.json",
    "explain": "IN/vqa --image IN/scenes/photos/00000.png --text circle --output OUT/why.html",
    "index": "IN/model --images IN/scenes/photos --data IN/pairs.jsonl --output-dir OUT",
    "search": "IN/index --text circle --model IN/model --images IN/scenes/photos --html OUT/hits.html",
    "shortlist": "IN/model --data IN/pairs.jsonl --regions IN/store --output-dir OUT",
    "ablate": "IN/study.yaml --rows none --seeds 0 --output-dir OUT",
    "probe": f"objects --backbone IN/vit --images IN/drawn/photos --train IN/drawn/objects.jsonl {QUICK} --output-dir OUT",  # noqa: E501
    "export": "IN/vqa --output-dir OUT",
    "filter": "IN/pairs.jsonl --evaluation IN/test.jsonl --output OUT/kept.jsonl",
    "convert": "IN/original.pt --tokenizer IN/bert --output-dir OUT",
    "import": "IN/features.tsv --output-dir OUT",
}
READERS = {"evaluate", "push", "serve"}
OVERWRITING = {"train", "shortlist", "probe"}
USERS = b'{"written by": "the user"}\n'


@pytest.fixture(autouse=True)
def _short_work(monkeypatch):
    shorten_work(monkeypatch.setattr)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = shutil.copytree(ROOT / "tests/formats/v1", tmp_path_factory.mktemp("outputs") / "in")
    mu.draw_scenes(folder / "scenes", 10)
    mu.draw_probe_scenes(folder / "drawn", 10)
    SAVERS["fine-tuned vit"](folder / "vit")
    detected_store(folder / "detected")
    questions = read_lines(folder / "questions.jsonl")
    write_lines(folder / "test.jsonl", questions[:2])
    write_lines(folder / "others.jsonl", questions[2:])
    recipe = {"extends": None, "max_steps": 2, "batch_size": 4, "save_strategy": "no"}
    recipe |= {"corpora": [{"table": "others.jsonl"}], "validation_sets": [{"table": "test.jsonl"}]}
    (folder / "study.yaml").write_text(yaml.safe_dump({"model": "bert", "regions": "store", "vqa": recipe}))
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = mu.UniterConfig(vocab_size=len(AutoTokenizer.from_pretrained(folder / "bert")), **sizes)
    torch.save(mu.UniterForPreTraining(config).state_dict(), folder / "original.pt")
    arrays = (base64.b64encode(part.numpy()).decode() for part in (torch.tensor([0.0, 0, 9, 9]), torch.ones(2048)))
    (folder / "features.tsv").write_text("\t".join(["1", "20", "20", "1", *arrays]) + "\n")
    return folder


def files_in(folder):
    return {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}


def visible_files(folder):
    return [name for name in files_in(folder) if "/." not in f"/{name}"]


def kind_of(name):
    """Photos, code files and shards come by the dozen, or under names drawn at random."""
    folder, _, file = name.rpartition("/")
    suffix = file.rpartition(".")[2]
    return (folder, suffix if suffix in ("py", "arrow") or folder.endswith("photos") else file)


def result_of(text, folder):
    """Without what differs between two runs of one command."""
    return json.loads(text.replace(str(folder), "OUT"), object_hook=lambda part: part | {"train_runtime": None})


@pytest.fixture(scope="module", params=WRITERS)
def command(request, inputs):
    """A command's arguments, and the files and result of an undisturbed run."""

    def arguments(output):
        words = WRITERS[request.param].split()
        return [request.param, *(word.replace("IN/", f"{inputs}/").replace("OUT", str(output)) for word in words)]

    folder = inputs.with_name(request.param)
    result = result_of(Command(arguments(folder), inputs.with_name("log"), prepare=shorten_work).succeed(), folder)
    return SimpleNamespace(name=request.param, arguments=arguments, names=visible_files(folder), result=result)


def test_every_command_is_listed():
    assert WRITERS.keys() | READERS == set(uniter_command.COMMANDS)


def test_a_users_files_stay(command, tmp_path):
    """All of the names at once, then one of each kind alone, since a refusal of one would hide the next."""
    alone = {kind_of(name): [name] for name in command.names if name.count("/") < 2}
    for place, names in enumerate([command.names, *alone.values()]):
        folder = tmp_path / str(place)
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(USERS)
        uniter_command.main(command.arguments(folder) + ["--overwrite"] * (command.name in OVERWRITING))
        assert all((folder / name).read_bytes() == USERS for name in names), names


def test_a_killed_command_finishes_when_repeated(command, tmp_path, capsys):
    folder = tmp_path / "out"
    entries = {name.partition("/")[0] for name in command.names}  # a subfolder may get its name in one step
    for renames in sorted({0, len(entries) // 2}):
        killed = Command(command.arguments(folder), tmp_path / "log", prepare=partial(shorten_and_die, folder, renames))
        assert killed.end() == -signal.SIGKILL, killed.output("err")[-2000:]
    capsys.readouterr()
    assert uniter_command.main(command.arguments(folder)) == 0, capsys.readouterr().err[-2000:]
    assert result_of(capsys.readouterr().out, folder) == command.result
    assert sorted(map(kind_of, visible_files(folder))) == sorted(map(kind_of, command.names))
    assert not list(folder.rglob(".uniter-draft*"))
