"""ONNX exports: `uniter export` as a function, and the model that runs one."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import nn

from ..checkpoints.cards import derive_card
from ..checkpoints.hub_files import CONFIG, GRAPHS
from ..checkpoints.loading import load_model
from ..checkpoints.starter import located
from ..model.additions import takes_aligned_inputs
from ..model.configuration_uniter import UniterConfig
from ..model.linear_path import AnswerMatcher
from ..model.modeling_uniter import POSITION_SIZE, Batch, UniterClassifierOutput, UniterPreTrainedModel
from ..model.packing import PhotoInputs, TextInputs
from ..processing.graph_making import quiet_exporter
from ..runtime.errors import UserError
from ..runtime.files import OwnedFolder, PathLike
from ..tasks.recall import Shortlist, shortlist_of
from ..tasks.registry import get_task

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

Feed = dict[str, np.ndarray]
Axes = tuple[str | None, ...]  # a name for each free axis, and None for each fixed one

GRAPH, TEXT_GRAPH, PHOTO_GRAPH = GRAPHS
GPU, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
OPSET = 18
PADDED_AXES = {"tokens": "attention_mask", "regions": "region_mask"}
TRACED = {"batch": 3, "choices": 4, "tokens": 5, "regions": 6, None: 2}
CHECKED = {"batch": 2, "choices": 3, "tokens": 9, "regions": 4, None: 2}
# Heads stay in float32: they are small, and their inputs are not normalised.
QUANTISED = ("encoder.layer.", "word_embeddings")


def export_model(
    model: PathLike, output_dir: PathLike, *, int8: bool = False, task: str | None = None
) -> dict[str, object]:
    """Write a checkpoint as ONNX, with its processor. `predict`, `evaluate_model` and the pipelines take the folder.

    Returns the files, and the largest difference from PyTorch's logits on a random batch of other sizes.

    Args:
        model: A checkpoint or an adapter, as for `load_model`.
        output_dir: Where the export goes. An earlier export there is replaced.
        int8: Store the encoder's weights in 8 bits, and quantise its activations as it runs.
        task: As for `load_model`.
    """
    folder = OwnedFolder(output_dir, "export")
    network, processor = load_model(model := located(model, task), task)
    network.requires_grad_(False).set_attn_implementation("eager")
    with folder.draft() as draft:
        network.stored_config().save_pretrained(draft)
        processor.save_pretrained(draft)
        folder.require_free([*GRAPHS, *(file.name for file in draft.iterdir())])
        _write_graphs(network, draft, int8)
        note = f"This is an ONNX export{', with the encoder in int8' if int8 else ''}."
        derive_card(model, draft, str(Path(output_dir).absolute()), note, keeps_results=not int8)
        difference = _largest_difference(network, draft)
        sizes = {path.name: round(path.stat().st_size / 1e6, 1) for path in sorted(draft.glob("*.onnx*"))}
        folder.install(draft, last=CONFIG, stale=folder.recorded_files())
    return {"output_dir": str(output_dir), "task": network.task, "megabytes": sizes, "largest_difference": difference}


def _write_graphs(model: UniterPreTrainedModel, folder: Path, int8: bool) -> None:
    inputs, axes = sample_inputs(model, TRACED)
    _write_graph(_Graph(model, lambda given: model(**given).logits), inputs, axes, folder / GRAPH, int8)
    shortlist = shortlist_of(model)
    if get_task(str(model.task)).matches and isinstance(shortlist, Shortlist) and shortlist.is_fitted:
        texts, photos = (
            {name: inputs[name] for name in half._fields if name in inputs} for half in (TextInputs, PhotoInputs)
        )
        if shortlist.path is not None and shortlist.path.classes:
            photos["region_labels"] = torch.rand(*inputs["region_mask"].shape, shortlist.path.classes)
            axes["region_labels"] = axes["region_features"]
        _write_graph(_Graph(model, shortlist.text_vectors), texts, axes, folder / TEXT_GRAPH, int8)

        def photo_vectors(given: Batch) -> torch.Tensor:  # the graph's input keeps its name of format 1
            return shortlist.photo_vectors({name.replace("_labels", "_classes"): given[name] for name in given})

        _write_graph(_Graph(model, photo_vectors), photos, axes, folder / PHOTO_GRAPH, int8)


def _largest_difference(model: UniterPreTrainedModel, export: Path) -> float:
    inputs, _ = sample_inputs(model, CHECKED)
    exported = OnnxModel(export, model.stored_config(), str(model.task))
    return float((exported(**inputs).logits - model(**inputs).logits).abs().max())


def sample_inputs(model: UniterPreTrainedModel, sizes: dict[str | None, int]) -> tuple[Batch, dict[str, Axes]]:
    """A random padded batch for the model's head, and the axes of each input."""
    columns, generator = [column.name for column in get_task(str(model.task)).columns], torch.Generator().manual_seed(0)
    has_choices = model._auto_class == "AutoModelForMultipleChoice"
    text: Axes = ("batch", "choices", "tokens") if has_choices else ("batch", "tokens")
    photo: Axes = ("batch", None, "regions") if "images" in columns else ("batch", "regions")
    words, regions = ([sizes[axis] for axis in axes] for axes in (text, photo))

    def mask(shape: list[int]) -> torch.Tensor:
        lengths = torch.randint(1, shape[-1] + 1, (*shape[:-1], 1), generator=generator)
        return (torch.arange(shape[-1]) < lengths).long()

    inputs = {
        "input_ids": torch.randint(model.config.vocab_size, words, generator=generator),
        "attention_mask": mask(words),
        "token_type_ids": torch.zeros(words, dtype=torch.long),
        "region_features": torch.randn(*regions, model.config.region_feature_size, generator=generator),
        "region_positions": torch.rand(*regions, POSITION_SIZE, generator=generator),
        "region_mask": mask(regions),
    }
    if model.config.is_aligned and takes_aligned_inputs(type(model)):
        sentences = torch.randn(*words[:-1], model.config.region_feature_size, generator=generator)
        classes = torch.randn(*regions, len(model.config.entries["aligned"]["classes"]), generator=generator)
        inputs |= {
            "text_features": nn.functional.normalize(sentences, dim=-1),
            "region_classes": (5 * classes).softmax(-1),
        }
    axes = {name: text if name in TextInputs._fields else photo for name in inputs}
    return inputs, axes | {"text_features": text[:-1]}


class _Graph(nn.Module):
    def __init__(self, model: nn.Module, compute: Callable[[Batch], torch.Tensor]) -> None:
        super().__init__()
        self.model, self.compute = model, compute

    def forward(self, inputs: Batch) -> torch.Tensor:
        return self.compute(inputs)


def _write_graph(graph: _Graph, inputs: Batch, axes: dict[str, Axes], path: Path, int8: bool) -> None:
    free = {name: {place: axis for place, axis in enumerate(axes[name]) if axis} for name in inputs}
    with quiet_exporter():
        program = torch.onnx.export(
            graph.eval(),
            (inputs, {}),
            input_names=list(inputs),
            output_names=["logits" if path.name == GRAPH else "vectors"],
            dynamic_shapes=(free,),
            opset_version=OPSET,
            verbose=False,
        )
        assert program is not None
        scopes = {node.name: node.metadata_props.get("namespace", "") for node in program.model.graph}
        chosen = [name for name, scope in scopes.items() if _is_quantised(scope, graph.model)]
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # they hold stack traces, with this machine's paths
        for weight in program.model.graph.initializers.values() if int8 else ():
            weight.shape = None  # the quantiser transposes some, and its older versions then trip on the stated shape
        program.save(path)
        if int8:
            from onnxruntime.quantization import quantize_dynamic

            quantize_dynamic(path, path, ["MatMul", "Gather"], per_channel=True, nodes_to_quantize=chosen)


def _is_quantised(scope: str, model: nn.Module) -> bool:
    """The answer matcher magnifies small differences between sentences, and would magnify rounding with them."""
    return any(part in scope for part in QUANTISED) and not (AnswerMatcher.is_on(model) and ".sentences." in scope)


class OnnxModel(nn.Module):
    """An export in a head's place. It is its own shortlist, and opens each graph when that is first run."""

    objectives = ("itm",)  # of a pre-trained model
    dtype = torch.float32  # of the tensors that it takes and gives
    input_modalities = ("image", "text")

    def __init__(self, folder: Path, config: UniterConfig, task: str) -> None:
        super().__init__()
        self.name_or_path, self.config, self.task, self.tasks = str(folder), config, task, (task,)
        self.device, self.is_fitted, self._open = torch.device("cpu"), (folder / TEXT_GRAPH).exists(), cache(_session)
        self.session(GRAPH)
        # A head that is borrowed zero-shot is the exported head's last output.
        self._is_borrowed = get_task(task).model_class is not get_task(str(config.task)).model_class

    @property
    def shortlist(self) -> Self:
        return self

    def session(self, graph: str) -> "InferenceSession":
        return self._open(Path(self.name_or_path, graph), self.device)

    def run(self, graph: str, inputs: Batch) -> torch.Tensor:
        session = self.session(graph)
        if (ids := inputs.get("input_ids")) is not None:
            inputs = {"attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids), **inputs}
        if absent := [f"`{node.name}`" for node in session.get_inputs() if node.name not in inputs]:
            raise UserError(f"This export needs {' and '.join(absent)} too. Its processor gives all of its inputs.")
        feed = {node.name: inputs[node.name].numpy(force=True) for node in session.get_inputs()}
        feeds = _each_example(session, feed) if session.get_providers() == [CPU] else [feed]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # one example is too small for many cores
            outputs = np.concatenate(list(pool.map(lambda part: session.run(None, part)[0], feeds)))
        return torch.from_numpy(outputs).to(self.device)

    def text_vectors(self, inputs: Batch) -> torch.Tensor:
        return self.run(TEXT_GRAPH, inputs)

    def photo_vectors(self, inputs: Batch) -> torch.Tensor:
        classes = self.config.entries.get("linear_path", {"classes": 0})["classes"]
        none = torch.zeros(*inputs["region_mask"].shape, classes)
        probs = inputs.get("region_classes", none)
        return self.run(PHOTO_GRAPH, {**inputs, "region_labels": probs if probs.shape == none.shape else none})

    def to(self, target: torch.device | torch.dtype) -> Self:  # type: ignore[override]
        """It keeps the precision that it was made in."""
        if not isinstance(target, torch.dtype):
            self.device = torch.device(target)
        return self

    def forward(self, objective: object = "itm", **inputs: torch.Tensor) -> UniterClassifierOutput:
        if objective not in self.objectives:
            raise UserError(f"An export has no head for '{objective}'. Use the checkpoint that it was made from.")
        if self.config.is_aligned and (classes := inputs.get("region_classes")) is not None and not classes.shape[-1]:
            inputs["region_classes"] = nn.functional.pad(classes, (0, len(self.config.entries["aligned"]["classes"])))
        logits = self.run(GRAPH, inputs)
        return UniterClassifierOutput(logits=logits[:, -1:] if self._is_borrowed else logits)

    def embed_alone(self, one_modality: Batch) -> Batch:
        """The graph embeds for itself."""
        return one_modality

    def score_texts(self, texts: Batch, photo: Batch) -> torch.Tensor:
        repeated = {name: value.expand(len(texts["input_ids"]), *value.shape[1:]) for name, value in photo.items()}
        return self(**texts, **repeated).logits[:, -1]

    def can_generate(self) -> bool:
        return False

    def save_pretrained(self, *args: object, **kwargs: object) -> None:
        raise UserError(f"An export cannot be saved again. Copy {self.name_or_path}, or use `uniter push`.")


def _session(path: Path, device: torch.device) -> "InferenceSession":
    import onnxruntime as runtime

    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the extractor needs the cores too
    has_gpu = device.type == "cuda" and GPU in runtime.get_available_providers()
    providers = [(GPU, {"device_id": device.index or 0}), CPU] if has_gpu else [CPU]
    try:
        return runtime.InferenceSession(path, options, providers)
    except Exception as error:  # its errors share no other base class
        raise UserError(f"{path} is missing, truncated or damaged ({error}). Export the model again.") from error


def _each_example(session: "InferenceSession", feed: Feed) -> Iterator[Feed]:
    """Alone, an example has no padding to pay for, and int8 scales its activations by nothing of its batch mates."""
    axes, answered = {node.name: node.shape for node in session.get_inputs()}, str(session.get_outputs()[0].shape)
    masks = {axis: feed[name] for axis, name in PADDED_AXES.items() if name in feed and axis not in answered}
    for row in range(len(next(iter(feed.values())))):
        cuts = {axis: slice(mask[row].nonzero()[-1].max(initial=0) + 1) for axis, mask in masks.items()}
        cuts["batch"] = slice(row, row + 1)
        yield {name: feed[name][tuple(cuts.get(axis, slice(None)) for axis in axes[name])] for name in feed}
