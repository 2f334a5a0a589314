"""The original's checkpoints as our models. They record no task and few sizes, so the tensors must tell."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields

import torch
from huggingface_hub.errors import StrictDataclassError

from ..model.classification_heads import ENTAILMENT_LABELS
from ..model.configuration_uniter import UniterConfig
from ..model.transfer import summarise_weights, transfer_weights
from ..model.uniter_model import TYPE_TABLE, UniterModel, UniterPreTrainedModel
from ..runtime.errors import UserError, refusals_as_mistakes
from ..runtime.files import PathLike, read_json
from ..tasks.answer_lists import read_answer_list
from ..tasks.registry import get_task
from ..tasks.task import label_fields
from .checkpoint_files import CheckpointFiles, read_checkpoint_files
from .key_names import original_names, why_unused

logger = logging.getLogger(__name__)

State = Mapping[str, torch.Tensor]
Fields = dict[str, object]
Config = PathLike | Mapping[str, object] | UniterConfig | None
Answers = PathLike | Sequence[str] | None

HEAD_SIZE = 64  # of one attention head, in every released model
WORD_TABLE = "uniter.embeddings.word_embeddings.weight"
# Each size, and the weight and axis that show it.
_SIZES = {
    "vocab_size": (WORD_TABLE, 0),
    "hidden_size": (WORD_TABLE, 1),
    "type_vocab_size": (TYPE_TABLE, 0),
    "max_position_embeddings": ("uniter.embeddings.position_embeddings.weight", 0),
    "intermediate_size": ("uniter.encoder.layer.0.intermediate.dense.weight", 0),
    "region_feature_size": ("uniter.img_embeddings.img_linear.weight", 1),
    "num_region_classes": ("region_classifier.net.3.weight", 0),
}
_RUN_OPTIONS = {"train_loss": "referring_loss", "margin": "margin", "hard_ratio": "hard_ratio"}


@dataclass
class KeyReport:
    """What became of each key of the file, and which of the model's weights it lacked."""

    loaded: list[str] = field(default_factory=list)
    unused: dict[str, str] = field(default_factory=dict)  # with the reason
    unexplained: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)


def load_original_checkpoint(
    checkpoint: PathLike | Mapping[str, object], config: Config = None
) -> UniterPreTrainedModel:
    """A checkpoint of the original release, VILLA or MMF as the right class, in float32 and in evaluation mode.

    Args:
        checkpoint: A file, a run folder, a tar archive, a URL or a state dictionary.
        config: The original's model config, as a file or a dictionary. Only the number of attention heads cannot be
            told from the tensors; by default it comes from the run folder, or is one for each 64 hidden units.
    """
    return build_original(read_checkpoint_files(checkpoint), config)[0]


def build_original(
    files: CheckpointFiles, config: Config = None, answers: Answers = None
) -> tuple[UniterPreTrainedModel, KeyReport]:
    names = original_names(files.state, files.name)
    state = {names[key]: value for key, value in files.state.items()}
    _require_uniter(state, files.name)
    task, head_fields = _infer_head(state, files.descriptions.get("options") or {})
    if task == "vqa":
        head_fields |= _answer_fields(len(state["vqa_output.3.weight"]), answers, files)
    elif answers is not None:
        raise UserError(f"An answer list goes with a VQA checkpoint, and {files.name} is for {task or 'no task'}.")
    model_class = UniterModel if task is None else get_task(task).model_class
    # A file may hold weights that were never tied; tying them would change its results.
    ties = (model_class._tied_weights_keys or {}).items()
    tied = all(torch.equal(state[copy], state[source]) for copy, source in ties if {copy, source} <= state.keys())
    values = _encoder_fields(state, config, files) | head_fields | {"task": task, "tie_word_embeddings": tied}
    with refusals_as_mistakes(f"The config of {files.name}", (ValueError, StrictDataclassError)):
        model_config = UniterConfig(**values | {"converted": True})
    model = model_class(model_config)

    prefix = "uniter." if task is None else ""
    shapes = {prefix + key: value.shape for key, value in model.state_dict().items()}
    report = KeyReport()
    for key, ours in names.items():
        if ours in shapes:
            if state[ours].shape != shapes[ours] and ours != TYPE_TABLE:
                raise UserError(
                    f"{files.name}: {key} has shape {tuple(state[ours].shape)}, but the other tensors call for "
                    f"{tuple(shapes[ours])}. It is not a model of the original's architecture."
                )
            report.loaded.append(key)
        elif reason := why_unused(ours):
            report.unused[key] = reason
        else:
            report.unexplained.append(key)
    report.new = transfer_weights({key.removeprefix(prefix): value for key, value in state.items()}, model)
    if report.new:
        logger.warning(
            "%s lacks these weights, which are newly initialised: %s.", files.name, summarise_weights(report.new)
        )
    if report.unexplained:
        logger.warning(
            "%s has keys that UNITER does not, which are left out: %s.", files.name, ", ".join(report.unexplained)
        )
    return model.eval(), report


def _require_uniter(state: State, name: str) -> None:
    if any(key not in state for key in (WORD_TABLE, _SIZES["intermediate_size"][0])):
        is_bert = any(key.endswith("embeddings.word_embeddings.weight") for key in state) and WORD_TABLE not in state
        remedy = "To start from a text model, give its folder or Hub name to `uniter train --model`." if is_bert else ""
        raise UserError(
            f"{name} has none of UNITER's encoder weights, so it would load nothing. Its keys look like "
            f"'{next(iter(state))}'. {remedy}".strip()
        )
    if flat := [key for key, _ in _SIZES.values() if key in state and state[key].ndim != 2]:
        raise UserError(f"{name}: {flat[0]} is not a matrix. It is not a model of the original's architecture.")


def _infer_head(state: State, options: Mapping[str, object]) -> tuple[str | None, Fields]:
    """The task, and the config fields of its head. `options` are those of the run, where known."""
    trained_with = {ours: options[theirs] for theirs, ours in _RUN_OPTIONS.items() if options.get(theirs) is not None}
    types = len(state.get(TYPE_TABLE, ()))
    if "rank_output.weight" in state:
        return "retrieval", trained_with
    if "vqa_output.3.weight" in state:
        is_entailment = len(state["vqa_output.3.weight"]) == len(ENTAILMENT_LABELS)
        return ("entailment", label_fields(ENTAILMENT_LABELS)) if is_entailment else ("vqa", {})
    if "vcr_output.3.weight" in state:
        return "vcr", {}
    if "nlvr2_output.weight" in state:
        is_triplet = state["nlvr2_output.weight"].shape[-1] == state[WORD_TABLE].shape[1]
        head = "pair-biattn" if "attn1.in_proj_weight" in state else "triplet" if is_triplet else "pair"
        second_type = 2 if types > 2 and options.get("use_img_type", True) else 1
        return "nlvr2", {"reasoning_head": head, "second_image_type": second_type} | label_fields(["False", "True"])
    if "re_output.weight" in state or "re_output.0.weight" in state:
        return "referring", trained_with | {"referring_layers": 1 if "re_output.weight" in state else 2}
    if any(key.startswith(("cls.", "itm_output.", "feat_regress.", "region_classifier.")) for key in state):
        return "vcr-pretrain" if types == get_task("vcr").model_class.num_types else "pretrain", {}
    return None, {}


def _answer_fields(count: int, answers: Answers, files: CheckpointFiles) -> Fields:
    if (answers := files.descriptions.get("answers") if answers is None else answers) is None:
        logger.warning(
            "%s comes without answer names. Give `uniter convert` the original's ans2label.json as --answers.",
            files.name,
        )
        return label_fields([f"LABEL_{index}" for index in range(count)])
    if len(names := read_answer_list(answers)) != count:
        raise UserError(
            f"{files.name} scores {count} answers, but the answer list has {len(names)}. Give its own list."
        )
    return label_fields(names)


def _encoder_fields(state: State, config: Config, files: CheckpointFiles) -> Fields:
    layers = {int(match[1]) for key in state if (match := re.match(r"uniter\.encoder\.layer\.(\d+)\.", key))}
    if len(layers) <= max(layers):
        raise UserError(f"{files.name} lacks whole layers: it has only {sorted(layers)}.")
    sizes = {size: state[key].shape[axis] for size, (key, axis) in _SIZES.items() if key in state}
    sizes["num_hidden_layers"] = len(layers)

    given = read_json(config) if isinstance(config, str | os.PathLike) else config
    given = given.to_dict() if isinstance(given, UniterConfig) else given
    if config is None:  # a config.json that merely lies beside the file may be another model's
        beside = files.descriptions.get("config")
        given = beside if isinstance(beside, Mapping) and beside.get("hidden_size") == sizes["hidden_size"] else {}
    if not isinstance(given, Mapping) or (config is not None and "num_attention_heads" not in given):
        raise UserError(f"{config!s:.200} is not a model config, such as the original's config/uniter-base.json.")
    for size in ("hidden_size", "num_hidden_layers", "intermediate_size"):
        if given.get(size, sizes[size]) != sizes[size]:
            raise UserError(
                f"The config has {size} {given[size]}, but {files.name} has {sizes[size]}. Give its own config."
            )
    if "num_attention_heads" not in given and sizes["hidden_size"] % HEAD_SIZE:
        raise UserError(f"The tensors of {files.name} do not tell its number of attention heads. Give its --config.")
    own = {entry.name for entry in fields(UniterConfig)} & set(UniterConfig.__annotations__)
    stated = {name: value for name, value in given.items() if name in own}
    return {"num_attention_heads": sizes["hidden_size"] // HEAD_SIZE} | stated | sizes
