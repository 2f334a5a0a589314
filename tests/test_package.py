import ast
import re
import sys

import pytest
from support import ROOT, hub_model, run_python

import modeling_uniter

PACKAGE = ROOT / "modeling_uniter"
LAYERS = ["cli", "ablation", "probing", "inference", "training", "original", "tasks", "data"]
TRAVELLING = {"model": {"torch", "transformers", "huggingface_hub"}}
TRAVELLING["processing"] = TRAVELLING["model"] | {"numpy", "PIL", "safetensors", "torchvision"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.level, node.module


def test_imports_point_one_way():
    for path in PACKAGE.glob("*/*.py"):
        layer = path.parent.name
        below = [*LAYERS[LAYERS.index(layer) + 1 :], *TRAVELLING] if layer in LAYERS else []
        for level, module in imports(path):
            assert level != 2 or module.split(".")[0] in below, f"{path} imports {module}"
            assert not module.startswith("modeling_uniter"), f"{path} imports {module}"


@pytest.mark.parametrize("folder", TRAVELLING)
def test_remote_code_is_flat_and_imports_no_extra(folder):
    for path in (PACKAGE / folder).glob("*.py"):
        for level, module in imports(path):
            allowed = TRAVELLING[folder] | sys.stdlib_module_names
            assert (level == 1 and "." not in module) or (level == 0 and module.split(".")[0] in allowed), (
                path,
                module,
            )


def test_remote_code_file_names_are_unique():
    names = [path.name for folder in TRAVELLING for path in (PACKAGE / folder).glob("[a-z]*.py")]
    assert len(names) == len(set(names)) and "modeling_uniter.py" not in names


def test_importing_loads_no_training_library():
    code = "import sys, modeling_uniter; print([m for m in ('datasets', 'evaluate', 'ot', 'lmdb') if m in sys.modules])"
    assert run_python("-c", code).strip() == "[]"


def test_help_needs_neither_torch_nor_transformers():
    code = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None\n"
    code += "import uniter_command; uniter_command.main(['-h'])"
    assert "extract" in run_python("-c", code)


def test_every_public_name_exists_and_is_documented():
    page = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    for name in modeling_uniter.__all__:
        assert getattr(modeling_uniter, name).__doc__, name
        assert f"`{name}" in page, name


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page, target)


def test_the_manuals_snippets_run(tmp_path, monkeypatch):
    hub_model("sentence-transformers/all-MiniLM-L6-v2")
    monkeypatch.chdir(tmp_path)
    for page in ("python.md", "regions.md", "training.md"):
        names = {}
        for snippet in re.findall(
            r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL
        ):
            exec(snippet, names)
    assert modeling_uniter.load_model("merged")[0].task == "vqa" and len(modeling_uniter.RegionStore("own_store")) == 1
