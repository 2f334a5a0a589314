import ast
import configparser
import graphlib
import sys

import pytest
from support import ROOT, run_python, tiny_config
from transformers import Trainer

import modeling_uniter as mu
from modeling_uniter import UniterTrainer

PACKAGE = ROOT / "modeling_uniter"
LAYERS = ["cli", "serve", "ablation", "probing", "training", "search", "inference", "checkpoints"]
LAYERS += ["original", "tasks", "sentences", "data", "runtime"]
# A model that has no shortlist gets one for its index, and `from_pretrained` with new labels begins a training.
UPWARDS = {("indexing.py", "training.starting"), ("auto_classes.py", "training.fitting")}
TRAVELLING = {"model": {"torch", "transformers", "huggingface_hub"}}
TRAVELLING["processing"] = TRAVELLING["model"] | {"numpy", "PIL", "pillow_heif", "safetensors", "torchvision"}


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
            assert level != 2 or module.split(".")[0] in below or (path.name, module) in UPWARDS, (
                f"{path} imports {module}"
            )
            assert level or not module.startswith("modeling_uniter"), f"{path} imports {module}"


def test_no_files_import_each_other_in_a_circle():
    def imported(path):
        return [path.parents[level - 1] / f"{module.replace('.', '/')}.py" for level, module in imports(path) if level]

    graph = {path: imported(path) for path in PACKAGE.glob("*/*.py")}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == graph.keys()


def test_the_trainer_overrides_few_private_methods():
    assert UniterTrainer.__bases__ == (Trainer,)
    overridden = [name for name in vars(UniterTrainer) if callable(vars(Trainer).get(name))]
    assert len([name for name in overridden if name[0] == "_" != name[1]]) <= 3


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
    assert len(names) == len(set(names))


def test_a_checkpoint_carries_only_its_own_code_and_none_that_hides_the_package(tmp_path):
    mu.UniterModel(tiny_config()).save_pretrained(tmp_path)
    code = {path.stem for path in tmp_path.glob("*.py")}
    assert code == {"configuration_uniter", "uniter_model", "additions", "packing", "transport"}


def test_searching_and_predicting_load_no_training_library():
    code = "import sys, modeling_uniter.cli.commands, modeling_uniter.inference.evaluating\n"
    code += "import modeling_uniter.inference.predicting, modeling_uniter.serve.app\n"
    unneeded = {"datasets", "evaluate", "peft", "ot", "lmdb", "gradio", "sklearn", "matplotlib"}
    unneeded |= {"modeling_uniter.training"}
    code += f"print({unneeded} & sys.modules.keys())"
    assert run_python("-c", code).strip() == "set()"


def test_the_command_defers_registering_only_until_a_model_is_loaded():
    code = "import os, uniter_command; uniter_command.main(['search', 'none', '--text', 'a']); import modeling_uniter\n"
    code += "from modeling_uniter import UniterConfig; import transformers\n"
    code += "print(type(transformers.AutoConfig.for_model('uniter')) is UniterConfig, 'DEFERS' in str(os.environ))"
    assert run_python("-c", code).split() == ["True", "False"]


def test_help_needs_neither_torch_nor_transformers():
    code = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None\n"
    code += "import uniter_command; uniter_command.main(['-h'])"
    assert "extract" in run_python("-c", code)


def test_a_wheel_would_hold_every_file():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    patterns = setup["options.package_data"]["modeling_uniter"].split(", ")
    files = {path for path in PACKAGE.rglob("*.*") if path.suffix not in (".py", ".pyc")}
    assert files == {path for pattern in patterns for path in PACKAGE.glob(pattern)}
    assert all(path.with_name("__init__.py").exists() for path in PACKAGE.rglob("*.py"))
