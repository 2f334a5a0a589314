"""The original's JSON configs as recipes. Every option is mapped, or reported with the reason."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import torch
from pydantic import PositiveInt

from ..runtime.errors import UserError, refusals_as_mistakes
from ..runtime.options import typed
from .databases import SELECTION_OPTIONS

logger = logging.getLogger(__name__)

Options = dict[str, Any]
Paths = str | list[str]

_MARKS = {"num_train_steps", "train_txt_db", "train_txt_dbs", "train_datasets"}
_RENAMED = {
    "learning_rate": "learning_rate",
    "num_train_steps": "max_steps",
    "warmup_steps": "warmup_steps",
    "weight_decay": "weight_decay",
    "seed": "seed",
    "n_workers": "dataloader_num_workers",
    "pin_mem": "dataloader_pin_memory",
} | {name: name for name in SELECTION_OPTIONS}
_HEAD_RATE = {"lr_mul": "head_lr_multiplier"}
_RENAMED_FOR = {
    "pretrain": {"mrm_prob": "region_mask_rate", "itm_neg_prob": "negative_rate", "itm_ot_lambda": "wra_weight"},
    "vcr-pretrain": {"mrm_prob": "region_mask_rate"},
    "retrieval": {"negative_size": "num_negatives", "hard_neg_size": "num_hard_negatives", "margin": "margin"},
    "vqa": _HEAD_RATE,
    "vcr": _HEAD_RATE,
    "referring": _HEAD_RATE
    | {"mlp": "referring_layers", "train_loss": "referring_loss", "margin": "margin", "hard_ratio": "hard_ratio"},
}
# What the original does where a config is silent, if our default differs.
_DEFAULTS_FOR: dict[str, Options] = {"pretrain": {"wra_weight": 0}, "retrieval": {"num_hard_negatives": 0}}
_BATCHES_OF_EXAMPLES = ("retrieval", "referring")
_REASONING_HEADS = {"triplet": "triplet", "paired": "pair", "paired-attn": "pair-biattn"}
# The options that are computed with here. Those that are only renamed get their types as any recipe's do.
_KINDS = {
    **dict.fromkeys(("train_batch_size", "gradient_accumulation_steps"), PositiveInt),
    **dict.fromkeys(("hard_neg_size", "max_txt_len"), int),
    **dict.fromkeys(("fp16", "use_img_type"), bool),
    "grad_norm": float,
    "betas": tuple[float, float],
    "model": Literal["triplet", "paired", "paired-attn"],
}
_UNMAPPED = {
    "output_dir": "--output-dir gives it",
    "compressed_db": "it is told from the database",
    "checkpoint_from": "it is told from the checkpoint",
    "test_txt_db": "score the test set afterwards with `uniter evaluate`",
    "test_img_db": "score the test set afterwards with `uniter evaluate`",
    "val_batch_size": "evaluation is batched by --eval-batch-tokens",
    "inf_minibatch_size": "evaluation is batched by --eval-batch-tokens",
    "full_val": "validation always scores all pairs",
    "fp16": "there is no GPU",
    "optim": "the optimiser is AdamW; --optim chooses another",
    "model_config": "the file is not there, so sizes are told from the checkpoint",
    "rank": "it describes an earlier run",
    "config": "it describes an earlier run",
}


def is_original_config(options: Mapping[str, object]) -> bool:
    return not _MARKS.isdisjoint(options)


def translate_config(
    task: str, config: Mapping[str, object], path: Path, remap: Mapping[str, str] | None, gpus: int | None
) -> Options:
    """Our options for the same run.

    Args:
        remap: The container's folders to those here, such as `{"/txt": "data/txt_db"}`.
        gpus: How many the original ran on; by default the count in the file's name.
    """
    left: Options = {name: value for name, value in config.items() if value is not None}
    left |= {name: typed(f"{path}: `{name}`", left[name], kind) for name, kind in _KINDS.items() if name in left}
    renamed = _RENAMED | _RENAMED_FOR.get(task, {})
    options = _DEFAULTS_FOR.get(task, {}) | {
        ours: left.pop(theirs) for theirs, ours in renamed.items() if theirs in left
    }
    misshapen = (KeyError, TypeError, AttributeError, ValueError)
    with refusals_as_mistakes(f"{path} is not laid out as the original's configs are", misshapen):
        options |= _batch(task, left, path, gpus, options) | _training(task, left) | _files(left, remap or {})
    for name in left:
        logger.warning("%s: `%s` is not used: %s.", path.name, name, _UNMAPPED.get(name, f"{task} has no such option"))
    return options


def _batch(task: str, left: Options, path: Path, gpus: int | None, options: Options) -> Options:
    named = re.search(r"(\d+)gpu", path.name, re.IGNORECASE)
    if (gpus := gpus if gpus is not None else int(named[1]) if named else 0) < 1:
        raise UserError(
            f"The batch size in {path} is per GPU, and its name does not say how many there were, as in "
            f"train-vqa-base-4gpu.json. Give the count with --original-gpus."
        )
    each, accumulation = left.pop("train_batch_size"), left.pop("gradient_accumulation_steps", 1)
    parts, by_example = gpus * accumulation, task in _BATCHES_OF_EXAMPLES
    unit = "examples" if by_example else "tokens"
    factors = f"{each} {unit} × {gpus} GPUs × {accumulation} accumulated"
    logger.info("%s: %s = an effective batch of %d %s.", path.name, factors, each * parts, unit)
    mined = bool(options.get("num_hard_negatives"))
    # The original sums what we average: accumulated batches and, with hard negatives, the two directions.
    clip = max(left.pop("grad_norm", 2.0), 0) / accumulation / (2 if mined else 1)
    batch = {"batch_size" if by_example else "batch_tokens": each * parts, "max_grad_norm": clip}
    if not by_example and task != "vcr" and "val_batch_size" in left:
        batch["eval_batch_tokens"] = left.pop("val_batch_size")
    return batch | {"micro_batches": each * parts if mined else parts}


def _training(task: str, left: Options) -> Options:
    options: Options = {}
    if "betas" in left:
        options["adam_beta1"], options["adam_beta2"] = left.pop("betas")
    if "dropout" in left:
        options["hidden_dropout_prob"] = options["attention_probs_dropout_prob"] = left.pop("dropout")
    if (limit := left.pop("max_txt_len", -1)) != -1:
        options["max_train_tokens"] = limit
    if task == "referring":
        options |= {"eval_strategy": "epoch", "metric_for_best_model": "accuracy"}
    elif "valid_steps" in left:
        options["eval_steps"] = options["save_steps"] = left.pop("valid_steps")
    if left.get("optim") == "adamw":
        del left["optim"]
    if "fp16" in left and (torch.cuda.is_available() or not left["fp16"]):
        options["fp16"] = left.pop("fp16")
    if task == "nlvr2":
        options["reasoning_head"] = _REASONING_HEADS[left.pop("model", "paired")]
        options["second_image_type"] = 2 if left.pop("use_img_type", False) else 1
    return options


def _files(left: Options, remap: Mapping[str, str]) -> Options:
    def located(written: str) -> str:
        for theirs in sorted(remap, key=len, reverse=True):
            if PurePosixPath(written).is_relative_to(theirs):
                return str(Path(remap[theirs], PurePosixPath(written).relative_to(theirs)))
        return written

    def data_set(texts: Paths, images: Paths) -> Options:
        texts, images = ([paths] if isinstance(paths, str) else paths for paths in (texts, images))
        # VCR writes "annotated;detected", and may leave either out.
        kinds = zip(*([located(part) for part in folders.split(";") if part] for folders in images), strict=True)
        stores = dict(zip(("regions", "extra_regions"), (list(dict.fromkeys(kind)) for kind in kinds), strict=False))
        return {"table": [located(text) for text in texts]} | stores

    def mix(entry: Options) -> dict[str, float]:
        names = [name.replace("mrckl", "mrc_kl") for name in entry["tasks"]]
        return dict(zip(names, entry.get("mix_ratio") or [1] * len(names), strict=True))

    options: Options = {}
    if "checkpoint" in left:
        options["model"] = located(left.pop("checkpoint"))
    if "model_config" in left and Path(located(left["model_config"])).is_file():
        options["model_config"] = located(left.pop("model_config"))
    if corpora := left.pop("train_datasets", None):
        options["corpora"] = [data_set(entry["db"], entry["img"]) | {"mix": mix(entry)} for entry in corpora]
        options["objectives"] = {name: ratio for entry in corpora for name, ratio in mix(entry).items()}
    if held_out := left.pop("val_datasets", None):
        options["validation_sets"] = [
            data_set(entry["db"], entry["img"]) | {"name": entry["name"]} for entry in held_out
        ]
    for theirs, ours in (("train", "corpora"), ("val", "validation_sets")):
        for plural in ("", "s"):
            if f"{theirs}_txt_db{plural}" in left:
                options[ours] = [data_set(*(left.pop(f"{theirs}_{kind}_db{plural}") for kind in ("txt", "img")))]
    return options
