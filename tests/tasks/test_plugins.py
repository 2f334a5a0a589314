"""Tasks and objectives from outside the package."""

import ast
import copy
import importlib
import sys
import tomllib

import pytest
import torch
import transformers
from support import ROOT, read_json, read_lines, write_lines

import modeling_uniter as mu
from modeling_uniter.inference.auto_classes import register_pipelines
from modeling_uniter.processing.extractor_base import GROUP, load_plugins
from modeling_uniter.sentences.scenes import COLOURS
from modeling_uniter.tasks.pretrain import OBJECTIVES
from modeling_uniter.tasks.registry import TASKS

PLUGIN = ROOT / "examples" / "plugin"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts on the path what pip would, and forgets afterwards whatever was registered."""
    for registry in (TASKS, OBJECTIVES):
        monkeypatch.setattr(registry, "_entries", copy.copy(registry._entries))
    pipelines = transformers.pipelines.PIPELINE_REGISTRY
    monkeypatch.setattr(pipelines, "supported_tasks", dict(pipelines.supported_tasks))
    modules = []

    def run(entry_points, source):
        (info := tmp_path / "site" / "plugin-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
        ((name, module),) = entry_points.items()
        (info / "entry_points.txt").write_text(f"[{GROUP}]\n{name} = {module}\n")
        (info.parent / f"{module}.py").write_text(source, "utf-8")
        modules.append(module)
        monkeypatch.syspath_prepend(info.parent)
        importlib.invalidate_caches()
        load_plugins.cache_clear()
        register_pipelines([])  # as importing the package does

    yield run
    for module in modules:
        sys.modules.pop(module, None)
    transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING._extra_content.pop(mu.UniterConfig, None)


def test_the_example_works_in_every_command_and_the_pipeline(install, uniter, scenes, tmp_path):
    project = tomllib.loads((PLUGIN / "pyproject.toml").read_text())["project"]
    install(project["entry-points"][GROUP], (PLUGIN / "uniter_tagging.py").read_text("utf-8"))
    assert "uniter-token-classification" in transformers.pipelines.get_supported_tasks()
    assert "uniter_tagging" not in sys.modules

    rows = read_lines(scenes.table("referring"))[::8]
    for place, row in enumerate(rows):
        row["text"] = "the-" * (place % 3) + row["text"]  # a word of several tokens
        tags = ["colour" if word in COLOURS else "other" for word in row["text"].split()]
        row["tags"] = tags if place % 2 else " ".join(tags)
    table, model, store = write_lines(tmp_path / "tags.jsonl", rows), tmp_path / "tagger", ("--regions", scenes.store)
    quick = ("--max-steps", 30, "--learning-rate", 2e-3, "--save-strategy", "no", "--eval-steps", 30)
    uniter(
        "train", "token-classification", "--model", scenes.bert, "--train", table, *store, *quick, "--output-dir", model
    )

    assert uniter("evaluate", model, "--data", table, *store) == {"accuracy": 100}
    photo, text, tags = scenes.photos / "00001.png", "the-the red circle", ["other", "colour", "other"]
    assert uniter("predict", model, "--image", photo, "--text", text)["tags"] == tags
    tagged = transformers.pipeline("uniter-token-classification", str(model))(photo, text)
    assert [(word["word"], word["entity"]) for word in tagged] == list(zip(text.split(), tags, strict=True))
    assert transformers.AutoModelForTokenClassification.from_pretrained(model).config.num_labels == 2
    write_lines(table, [rows[0] | {"tags": ["other"]}])
    assert "row 1: give `text`, and a tag for each" in uniter("evaluate", model, "--data", table, *store, fails=True)


def test_the_example_uses_only_public_names():
    nodes = ast.walk(ast.parse((PLUGIN / "uniter_tagging.py").read_text("utf-8")))
    (ours,) = [node for node in nodes if isinstance(node, ast.ImportFrom) and "uniter" in node.module]
    assert ours.module == "modeling_uniter" and {alias.name for alias in ours.names} <= set(mu.__all__)


OBJECTIVE = """
import torch
from modeling_uniter import Objective, register_objective

@register_objective
class StartsWarm(Objective):
    name = "warm"
    figures = ("accuracy", "loss")

    def batch(self, collator, examples, batch):
        colours = [text.split()[1] for text in examples.values("text", batch.indices)]
        labels = torch.tensor([int(colour in ("red", "yellow", "purple")) for colour in colours])
        return collator.inputs(examples, batch.indices) | {"labels": labels}

    def loss(self, model, inputs, labels):
        logits = model.itm_output(model.uniter(**inputs).text_hidden_state[:, 2])
        return torch.nn.functional.cross_entropy(logits, labels), logits

    def measure(self, inputs, output):
        right = output.logits.argmax(1) == inputs["labels"]
        return super().measure(inputs, output) | {"warm_accuracy": (100 * int(right.sum()), len(right))}
"""


def test_a_users_objective_trains_and_is_validated(install, uniter, scenes, tmp_path):
    install({"warm": "warm_objective"}, OBJECTIVE)
    data = ("--model", scenes.bert, "--train", scenes.table("pretrain"), "--regions", scenes.store)
    quick = ("--max-steps", 30, "--batch-size", 16, "--learning-rate", 3e-3, "--linear-steps", 0)
    options = ("--objectives", "warm=9,mlm", "--hard-negative-rate", 0, "--save-strategy", "no", "--eval-steps", 30)
    result = uniter("train", "pretrain", *data, *quick, *options, "--output-dir", tmp_path / "out")
    assert result["warm_accuracy"] > 90 and result["warm_loss"] < 0.4 and "mlm_loss" in result
    assert "warm_loss" in read_json(tmp_path / "out" / "trainer_state.json")["log_history"][0]

    examples = mu.load_examples("pretrain", scenes.table("pretrain"), scenes.store)
    model, processor = mu.load_model(tmp_path / "out")
    batch = mu.PreTrainingCollator(processor, model.config, "warm")(examples[:4])
    assert torch.isfinite(model(**batch).loss)
    arguments = mu.UniterTrainingArguments(tmp_path / "taught", max_steps=1, save_strategy="no", use_cpu=True)
    collator = mu.PreTrainingCollator(processor, model.config, "warm", regions=mu.RegionStore(scenes.store))
    arguments.remove_unused_columns, rows = False, read_lines(scenes.table("pretrain"))[:8]
    taught = mu.UniterTrainer(model, arguments, collator, rows, processing_class=processor, teacher=tmp_path / "out")
    assert taught.train().training_loss > 0


def test_a_broken_plugin_is_named_and_stops_nothing_else(install, caplog):
    install({"broken": "broken_plugin"}, "raise RuntimeError('no')")
    assert "vqa" in list(TASKS) and "broken_plugin cannot be loaded" in caplog.text
    with pytest.raises(mu.UserError, match="no task 'broken'"):
        mu.get_metric("broken")


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(mu.UserError, match="'vqa' is built in"):
        mu.register_task(type("Mine", (mu.Task,), {"name": "vqa"}))


def test_a_task_may_add_to_the_inherited_score(scenes):
    class Counted(mu.Task):
        def score(self, predictions, examples, config):
            return super().score(predictions, examples, config) | {"count": len(examples)}

    examples = mu.load_examples("entailment", scenes.table("entailment")).select([0, 1])
    right, other = examples.values("label")
    predictions = [{"label": right}, {"label": (other + 1) % 3}]
    assert Counted().score(predictions, examples, None) == {"accuracy": 50, "count": 2}
    assert Counted().judge(predictions, examples, None).mistakes().tolist() == [1]
