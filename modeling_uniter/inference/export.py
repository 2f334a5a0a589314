"""`uniter export` as a function."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from ..checkpoints.cards import derive_card
from ..checkpoints.hub_files import CONFIG, GRAPH, GRAPHS
from ..checkpoints.loading import load_model
from ..checkpoints.starter import located
from ..model.additions import takes_aligned_inputs
from ..model.linear_path import AnswerMatcher
from ..model.modeling_uniter import POSITION_SIZE, UniterPreTrainedModel
from ..model.packing import PhotoInputs, TextInputs
from ..processing.graph_making import quiet_exporter
from ..runtime.files import OwnedFolder, PathLike
from ..tasks.recall import Shortlist, shortlist_of
from ..tasks.registry import get_task
from .opening import PHOTO_GRAPH, TEXT_GRAPH, OnnxModel

Inputs = dict[str, torch.Tensor]
Axes = tuple[str | None, ...]  # a name for each free axis, and None for each fixed one

OPSET = 18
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
    _write_graph(model, lambda given: model(**given).logits, inputs, axes, folder / GRAPH, int8)
    shortlist = shortlist_of(model)
    if get_task(str(model.task)).matches and isinstance(shortlist, Shortlist) and shortlist.is_fitted:
        texts, photos = (
            {name: inputs[name] for name in half._fields if name in inputs} for half in (TextInputs, PhotoInputs)
        )
        if shortlist.path is not None and shortlist.path.classes:
            photos["region_labels"] = torch.rand(*inputs["region_mask"].shape, shortlist.path.classes)
            axes["region_labels"] = axes["region_features"]
        _write_graph(model, shortlist.text_vectors, texts, axes, folder / TEXT_GRAPH, int8)

        def photo_vectors(given: Inputs) -> torch.Tensor:  # the graph's input keeps its name of format 1
            return shortlist.photo_vectors({name.replace("_labels", "_classes"): given[name] for name in given})

        _write_graph(model, photo_vectors, photos, axes, folder / PHOTO_GRAPH, int8)


def _largest_difference(model: UniterPreTrainedModel, export: Path) -> float:
    inputs, _ = sample_inputs(model, CHECKED)
    exported = OnnxModel(export, model.stored_config(), str(model.task))
    return float((exported(**inputs).logits - model(**inputs).logits).abs().max())


def sample_inputs(model: UniterPreTrainedModel, sizes: dict[str | None, int]) -> tuple[Inputs, dict[str, Axes]]:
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
    def __init__(self, model: nn.Module, compute: Callable[[Inputs], torch.Tensor]) -> None:
        super().__init__()
        self.model, self.compute = model, compute

    def forward(self, inputs: Inputs) -> torch.Tensor:
        return self.compute(inputs)


def _write_graph(
    model: nn.Module,
    compute: Callable[[Inputs], torch.Tensor],
    inputs: Inputs,
    axes: dict[str, Axes],
    path: Path,
    int8: bool,
) -> None:
    free = {name: {place: axis for place, axis in enumerate(axes[name]) if axis} for name in inputs}
    with quiet_exporter():
        program = torch.onnx.export(
            _Graph(model, compute).eval(),
            (inputs, {}),
            input_names=list(inputs),
            output_names=["logits" if path.name == GRAPH else "vectors"],
            dynamic_shapes=(free,),
            opset_version=OPSET,
            verbose=False,
        )
        assert program is not None
        scopes = {node.name: node.metadata_props.get("namespace", "") for node in program.model.graph}
        chosen = [name for name, scope in scopes.items() if _is_quantised(scope, model)]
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
