"""The original's checkpoints as our models. They record no task and few sizes, so the tensors must tell."""

import json
import logging
import os
import posixpath
import re
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AddedToken, AutoTokenizer

from ..model.configuration_uniter import UniterConfig
from ..model.modeling_uniter import ENTAILMENT_LABELS, TYPE_TABLE, UniterModel, UniterPreTrainedModel
from ..model.transfer import summarise_weights, transfer_weights
from ..processing.model_names import TOKENIZER, model_folder, named_tensors, read_weights
from ..processing.processing_uniter import CASED_WORDS, UniterProcessor, require_own_tokenizer
from ..runtime.errors import UserError, refusals_as_mistakes
from ..runtime.files import PathLike, read_json
from ..tasks.registry import get_task
from ..tasks.task import label_fields
from ..tasks.vqa import read_answer_list

logger = logging.getLogger(__name__)

WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
# Where a run keeps each description, seen from its weights.
_DESCRIPTIONS = {
    "../log/model.json": "config",
    "config.json": "config",
    "../log/hps.json": "options",
    "ans2label.json": "answers",
    "processor_config.json": "processor",  # only our own checkpoints have one
}

_MMF_PREFIXES = {
    "uniter.uniter.text_embeddings.": "uniter.embeddings.",
    "uniter.uniter.img_embeddings.final_layer_norm.": "uniter.img_embeddings.LayerNorm.",
    "uniter.uniter.": "uniter.",
    "uniter.heads.mlm.cls.": "cls.",
    "uniter.heads.itm.cls.seq_relationship.": "itm_output.",
    "uniter.heads.mrc.region_classifier.": "region_classifier.net.",
    "uniter.heads.mrfr.feat_regress.": "feat_regress.net.",
    "uniter.heads.mrfr.linear_proj_": "feat_regress.",
}
# MMF's classifier is VQA's head under other names, whichever task it is for.
_MMF_CLASSIFIER = {"1.dense": "0", "1.LayerNorm": "2", "2": "3"}
_MMF_CLASSIFIER_KEY = re.compile(r"uniter\.heads\.([^.]+)\.classifier\.(1\.dense|1\.LayerNorm|2)\.(weight|bias)")
_VOLTA_KEY = re.compile(r"image_location_embeddings|\.attention_self\.|[tv]_pooler\.|v_LayerNorm")
_UNUSED = {
    r"cls\.seq_relationship\..*": "BERT's next-sentence head",
    r".*\.(position_ids|token_type_ids)": "a buffer of indices",
    r"cls\.predictions\.decoder\.bias": "a copy of cls.predictions.bias",
    r"uniter\.(uniter|heads\.[^.]+)\.pooler\..*": "a pooler of MMF's that this head does not use",
    r"(cls|feat_regress|region_classifier|itm_output)\..*": "a pre-training head, which this task does not use",
}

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

# The detector's weights stay unstated: the Hub's may not be the very ones that made the original's features.
UNITER_FEATURES: dict[str, object] = {"name": "bottom-up", "preset": "uniter"}
CASED_TOKENIZER = "google-bert/bert-base-cased"
UNCASED_WORDS = 30_522


@dataclass
class CheckpointFiles:
    name: str
    state: dict[str, torch.Tensor]
    descriptions: dict[str, Any]  # the content of those that exist


def is_url(source: PathLike) -> bool:
    return str(source).startswith(("http://", "https://"))


def read_checkpoint_files(source: PathLike | Mapping[str, object]) -> CheckpointFiles:
    if isinstance(source, Mapping):
        return CheckpointFiles("the state dictionary", named_tensors(source, "The state dictionary"), {})
    name = str(source)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(source)
        if is_url(name):
            path = Path(scratch, "download.safetensors" if name.endswith(".safetensors") else "download")
            try:
                torch.hub.download_url_to_file(name, str(path))
            except OSError as error:
                raise OSError(f"{name} could not be downloaded: {error}") from error
        if not path.exists():
            raise FileNotFoundError(f"The checkpoint {name} does not exist.")
        if path.is_dir():
            near = [file for file in (*path.glob("*"), *path.glob("ckpt/*")) if file.suffix in WEIGHT_SUFFIXES]
            path = Path(choose_weights([file.as_posix() for file in near or path.rglob("*")], name))
            name = str(path)
        with refusals_as_mistakes(f"Download {name} again. It is cut short", (tarfile.TarError, EOFError, zlib.error)):
            if tarfile.is_tarfile(path):
                return _read_archive(path, name, Path(scratch))
        whole = path.absolute().as_posix()
        described = _descriptions(whole, lambda file: Path(file).read_bytes() if os.path.isfile(file) else None)
        return CheckpointFiles(name, read_weights(path, name), described)


def choose_weights(files: list[str], name: str) -> str:
    """The only weights file or, of one run's, the best or else the last."""
    weights = [
        path
        for path in map(PurePosixPath, files)
        if path.suffix in WEIGHT_SUFFIXES and not path.name.startswith((".", "train_state", "training_args", "results"))
    ]
    steps = {
        path: match[1] for path in weights if (match := re.fullmatch(r"model_(?:step|epoch)_(\d+|best)", path.stem))
    }
    if len({path.parent for path in steps}) == 1:
        return str(max(steps, key=lambda path: float(steps[path].replace("best", "inf"))))
    if not weights:
        raise UserError(f"{name} holds no checkpoint: no file ends in {', '.join(WEIGHT_SUFFIXES)}.")
    if len(weights) > 1:
        raise UserError(f"{name} holds several checkpoints: {', '.join(map(str, weights)):.300}. Give one of them.")
    return str(weights[0])


def _read_archive(path: Path, name: str, scratch: Path) -> CheckpointFiles:
    """Members are read, never unpacked under their own names, so none can be written outside the scratch folder."""
    with tarfile.open(path) as archive:
        members = {posixpath.normpath(member.name): member for member in archive if member.isfile()}
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # or an earlier step would be the last
            raise EOFError("it ends between two files")
        chosen, stream = choose_weights(list(members), name), cast(Callable[..., IO[bytes]], archive.extractfile)
        with (copy := scratch / f"weights{PurePosixPath(chosen).suffix}").open("wb") as target:
            shutil.copyfileobj(stream(members[chosen]), target)
        described = _descriptions(chosen, lambda file: stream(members[file]).read() if file in members else None)
    name = f"{chosen} in {name}"
    return CheckpointFiles(name, read_weights(copy, name), described)


def _descriptions(weights: str, read: Callable[[str], bytes | None]) -> dict[str, Any]:
    found = {}
    for place, kind in _DESCRIPTIONS.items():
        file = posixpath.normpath(posixpath.join(weights, "..", place))
        if kind not in found and (content := read(file)) is not None:
            with refusals_as_mistakes(f"{file} is not valid JSON"):
                found[kind] = json.loads(content)
    return found


def original_names(keys: Collection[str], name: str) -> dict[str, str]:
    """Each key as the original release writes it. Keys that have no such name stay as they are."""
    if any(_VOLTA_KEY.search(key) for key in keys):
        raise UserError(
            f"{name} is a VOLTA checkpoint. VOLTA's UNITER is another model, with its own vocabulary, box inputs and "
            f"poolers, and cannot be converted. Use the original's, VILLA's or MMF's."
        )
    names = {key: _plain(key) for key in keys}
    if "img_embeddings.img_linear.weight" in names.values():  # the encoder, saved on its own
        return {key: f"uniter.{plain}" for key, plain in names.items()}
    if any(plain.startswith("uniter.uniter.") for plain in names.values()):
        heads = [match[1] for plain in names.values() if (match := _MMF_CLASSIFIER_KEY.fullmatch(plain))]
        head = next(iter(heads), "itm")
        has_pooler = f"uniter.heads.{head}.pooler.dense.weight" in names.values()
        pooler = f"uniter.heads.{head}.pooler." if has_pooler else "uniter.uniter.pooler."
        return {key: _from_mmf(plain, head, pooler) for key, plain in names.items()}
    return names


def _plain(key: str) -> str:
    key = re.sub(r"^(module\.|model\.)*(bert\.(?=uniter\.|cls\.|\w+_output\.|feat_|region_|attn|fc\.))?", "", key)
    return re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", key))


def _from_mmf(key: str, head: str, pooler: str) -> str:
    if ".pooler." in key:  # each of MMF's heads owns one
        return key.replace(pooler, "uniter.pooler.")
    if (match := _MMF_CLASSIFIER_KEY.fullmatch(key)) and match[1] == head:
        return f"vqa_output.{_MMF_CLASSIFIER[match[2]]}.{match[3]}"
    prefix = next((prefix for prefix in _MMF_PREFIXES if key.startswith(prefix)), None)
    return key if prefix is None else _MMF_PREFIXES[prefix] + key.removeprefix(prefix)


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
        elif reason := next((why for pattern, why in _UNUSED.items() if re.fullmatch(pattern, ours)), None):
            report.unused[key] = reason
        else:
            report.unexplained.append(key)
    report.new = transfer_weights({key.removeprefix(prefix): value for key, value in state.items()}, model)
    if new := summarise_weights(report.new):
        logger.warning("%s lacks these weights, which are newly initialised: %s.", files.name, new)
    if strays := ", ".join(report.unexplained):
        logger.warning("%s has keys that UNITER does not, which are left out: %s.", files.name, strays)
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


def open_original(
    checkpoint: PathLike, config: Config = None, answers: Answers = None, tokenizer: PathLike = CASED_TOKENIZER
) -> tuple[UniterPreTrainedModel, UniterProcessor, KeyReport]:
    files = read_checkpoint_files(checkpoint)
    if "processor" in files.descriptions and "model.safetensors" in files.name:
        raise UserError(f"{files.name} is part of a checkpoint of ours. Name its folder, which must have config.json.")
    model, report = build_original(files, config, answers)
    with refusals_as_mistakes(f"The tokenizer {tokenizer}"):
        words = AutoTokenizer.from_pretrained(model_folder(str(tokenizer), needs=TOKENIZER), trust_remote_code=False)
    if (model.config.vocab_size, words.vocab_size) == (UNCASED_WORDS, CASED_WORDS):
        raise UserError(f"{files.name} is uncased. Convert it with --tokenizer google-bert/bert-base-uncased.")
    require_own_tokenizer(words, files.name, model.config.vocab_size)
    words.model_max_length, model.config.mask_token_id = model.config.max_position_embeddings, words.mask_token_id
    if model.task is not None:
        words.add_tokens([AddedToken(token, single_word=True) for token in get_task(model.task).added_tokens])
    return model, UniterProcessor(words, UNITER_FEATURES), report
