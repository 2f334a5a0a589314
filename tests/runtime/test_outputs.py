import json
import shutil

import pytest

from modeling_uniter.runtime.errors import UserError
from modeling_uniter.runtime.files import DRAFT, RECORD, OwnedFile, OwnedFolder


def write(folder, files, **options):
    with folder.draft() as draft:
        for name, text in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_text(text)
        folder.install(draft, **options)


def contents(path):
    files = (file for file in path.rglob("*") if file.is_file() and file.name != RECORD)
    return {file.relative_to(path).as_posix(): file.read_text() for file in files}


def test_own_files_are_replaced_and_removed_after_a_move(tmp_path):
    write(OwnedFolder(tmp_path / "a", "run"), {"x": "1", "state/y": "1", "other/z": "1"})
    (tmp_path / "a/other/mine").write_text("user")
    folder = OwnedFolder(shutil.move(tmp_path / "a", tmp_path / "b"), "run")
    write(folder, {"x": "2"}, stale=folder.recorded_files())
    assert contents(tmp_path / "b") == {"x": "2", "other/mine": "user"} and not (tmp_path / "b/state").exists()


@pytest.mark.parametrize("kind", ["the user's", "edited", "another owner's", "an input"])
def test_one_refused_file_stops_the_whole_install(tmp_path, kind):
    if kind != "the user's":
        write(OwnedFolder(tmp_path, "export" if kind == "another owner's" else "run"), {"x": "1"})
    (tmp_path / "x").write_text(kept := "user" if kind in ("the user's", "edited") else "1")
    folder = OwnedFolder(tmp_path, "run", [[tmp_path / "x"], None] if kind == "an input" else ())
    with pytest.raises(UserError, match="replace"):
        write(folder, {"a": "2", "x": "2"})
    folder.remove(["x"])
    assert contents(tmp_path) == {"x": kept}


def test_an_edited_card_stays(tmp_path):
    folder = OwnedFolder(tmp_path, "run")
    write(folder, {"README.md": "1"})
    write(folder, {"README.md": "2"})
    assert contents(tmp_path) == {"README.md": "2"}
    (tmp_path / "README.md").write_text("edited")
    write(folder, {"README.md": "3", "x": "3"})
    assert contents(tmp_path) == {"README.md": "edited", "x": "3"}


def test_a_folder_without_a_record_is_adopted_once(tmp_path):
    for name in ("run.json", "x", "README.md", "mine"):
        (tmp_path / name).write_text("old")
    folder = OwnedFolder(tmp_path, "run")
    folder.adopt("run.json", lambda: ["x", "README.md", "absent"])
    folder.adopt("run.json", lambda: ["mine"])
    assert sorted(folder.recorded_files()) == ["run.json", "x"]


def test_a_failure_leaves_nothing_and_a_kill_is_cleared_up(tmp_path):
    output = OwnedFile(tmp_path / "new/deep/x", "run")
    with pytest.raises(KeyError), output.draft() as path:
        path.write_text("half")
        left = path.parent.name
        raise KeyError
    assert not any(tmp_path.iterdir())
    (tmp_path / "new/deep" / left).mkdir(parents=True)
    (tmp_path / "new/deep" / RECORD).write_text('["run", "to')
    with output.draft() as path:
        path.write_text("whole")
    assert output.folder.owns("x") and not any(tmp_path.rglob(f"{DRAFT}*"))


def test_a_record_cannot_reach_outside_its_folder(tmp_path):
    write(OwnedFolder(tmp_path, "run"), {"x": "1"})
    content = json.loads((tmp_path / RECORD).read_text())[2]
    (tmp_path / "inner").mkdir()
    lines = [json.dumps(["run", name, content]) + "\n" for name in ("../x", str(tmp_path / "x"))]
    (tmp_path / "inner" / RECORD).write_text("".join(lines))
    assert OwnedFolder(tmp_path / "inner", "run").recorded_files() == []
