"""Opening checkpoints: UNITER's own, LoRA adapters, text models, and the original's, which `uniter convert` saves."""

import copy
import logging
import os
import re
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path

import torch
from transformers import AutoConfig, PreTrainedConfig

from ..model.configuration_uniter import UniterConfig
from ..model.modeling_uniter import WORD_TABLES, UniterModel, UniterPreTrainedModel
from ..model.transfer import REGION_PROJECTION, summarise_weights
from ..original.checkpoints import CASED_TOKENIZER, UNITER_FEATURES, Answers, Config, open_original
from ..processing.model_names import TOKENIZER, model_folder, places_near
from ..processing.processing_uniter import UniterProcessor, require_own_tokenizer
from ..runtime.errors import MISTAKES, UserError
from ..runtime.files import OwnedFolder, PathLike, read_json
from ..runtime.options import typed
from ..tasks.registry import TASKS, get_task
from ..tasks.task import Task, label_fields
from .cards import Origin, code, public_name, write_card
from .checkpoint import ENCODER, Checkpoint, State, read_text_model, with_tokenizer
from .hub_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CARD,
    CONFIG,
    PROCESSOR,
    RUN,
    WEIGHTS,
    find_file,
    has_config,
    is_export,
    is_hub_name,
    local_folder,
    reading,
)
from .starter import located

logger = logging.getLogger(__name__)

_DECODER = "cls.predictions.decoder."  # tied to the word table, and wrapped with it
_PEFT_PREFIX = "base_model.model."
_WORD_TABLE = r"uniter\.embeddings\.word_embeddings(\.token_adapter)?(\.base_layer)?\.weight"

_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "sentencepiece.bpe.model")
_PARSERS_RAISE = (Exception,)  # that of tokenizers raises nothing narrower

CONVERTED = "Its weights were converted, not trained"
STORY = (
    f"{CONVERTED}, from a file in the format of the "
    "[original release](https://github.com/ChenRocks/UNITER) by Yen-Chun Chen, Linjie Li, Licheng Yu, Ahmed El Kholy, "
    "Faisal Ahmed, Zhe Gan, Yu Cheng and Jingjing Liu, or of its relatives VILLA and MMF. Credit for the weights "
    "belongs to whoever trained that file. The paper's figures were not measured on this conversion, and its "
    "extractor is a port of the original's detector, so results from raw photos may differ from them."
)
LICENCE = "The weights keep the terms under which their file was released, and those of its training data."


def stated_base(adapter: Path) -> str:
    settings = typed(str(adapter / ADAPTER_CONFIG), read_json(adapter / ADAPTER_CONFIG), dict)
    return str(settings.get("base_model_name_or_path") or "")


def find_base(adapter: Path, recorded_digest: str | None, read: Callable[[str], Checkpoint]) -> Checkpoint:
    """Where the adapter says that it is or, if its weights are known, at the same place in a project that has moved."""
    stated = stated_base(adapter)
    problem = f"'{stated}', which cannot be found"
    above = Path(os.path.abspath(adapter)).parents if recorded_digest and not is_hub_name(stated) else ()
    near = (str(one) for one in (*places_near(stated, above), *above) if os.path.isfile(one) or has_config(one))
    for place in dict.fromkeys([stated, *near]):
        if not place or Path(place).resolve() == adapter.resolve():
            continue
        try:
            base = read(place)
        except MISTAKES as error:
            problem = f"'{stated}', which cannot be opened ({error})" if place == stated else problem
            continue
        if recorded_digest in (None, base.sampled_digest(), base.weights_digest):
            return base
        problem = f"other weights than those now in {place}"
    raise UserError(
        f"{adapter} is an adapter for {problem}. Restore that model or, if it has moved, correct "
        f"`base_model_name_or_path` in {ADAPTER_CONFIG}."
    )


def merge_adapter(adapter: Path, base: Checkpoint, own_config: UniterConfig | None) -> tuple[UniterConfig, State]:
    """The weights leave out any that neither the base nor the adapter has."""
    from peft import PeftConfig, PeftModel, load_peft_weights

    if not any(adapter.glob("adapter_model.*")):  # PEFT would look for it on the Hub
        raise FileNotFoundError(f"{adapter} has no {ADAPTER_WEIGHTS}. Copy it again.")
    if (settings := PeftConfig.from_pretrained(str(adapter))).is_prompt_learning:
        raise UserError(
            f"{adapter} is an adapter for prompt learning ({settings.peft_type.value}), which has no weights to merge. "
            f"Open it with `PeftModel.from_pretrained(base, ...)`, or train LoRA."
        )
    saved = {name.removeprefix(_PEFT_PREFIX): value for name, value in load_peft_weights(str(adapter), "cpu").items()}
    start = copy.deepcopy(own_config or base.config)
    tables = [value for name, value in saved.items() if re.fullmatch(_WORD_TABLE, name)]
    start.vocab_size = len(tables[0]) if tables else start.vocab_size  # PEFT saves one that was resized
    config = _fitting_config(adapter, saved, start, is_own=own_config is not None)
    model = base.build(get_task(str(config.task)).model_class, copy.deepcopy(config))
    model.config.tie_word_embeddings = False  # merging unties the saved copies; the model built from them ties again
    PeftModel.from_pretrained(model, adapter, torch_device="cpu").merge_and_unload()
    absent = set(model.new_weights) - saved.keys() - set(WORD_TABLES if tables else ())
    return config, {name: value for name, value in model.state_dict().items() if name not in absent}


def _fitting_config(adapter: Path, saved: State, start: UniterConfig, is_own: bool) -> UniterConfig:
    """PEFT saves no config, so the head's weights must tell its task and number of labels."""
    hinted = (read_json(adapter / ADAPTER_CONFIG).get("auto_mapping") or {}).get("base_model_class")
    tasks = sorted(TASKS.values(), key=lambda task: (task.model_class.__name__ != hinted, task.name != start.task))
    head = {name: value for name, value in saved.items() if not name.startswith((ENCODER, _DECODER))}
    counts = sorted({len(value) for name, value in head.items() if name.endswith("bias")})
    for task in tasks:
        for count in dict.fromkeys([start.num_labels, *counts]):
            config = copy.deepcopy(start)
            if count != start.num_labels or (task.name != start.task and not is_own):
                config.update(label_fields([f"LABEL_{index}" for index in range(count)]))
            config.task = task.name
            with torch.device("meta"):
                model = task.model_class(config)
            if all(_fits(name, value, model) for name, value in head.items()):
                return config
    raise UserError(f"{adapter} has a head that no task's model has. Save `model.config` beside the adapter.")


def _fits(name: str, value: torch.Tensor, model: torch.nn.Module) -> bool:
    module, is_lora, _ = name.partition(".lora_")
    try:
        if is_lora:
            return bool(model.get_submodule(module))
        return attrgetter(name.replace(".base_layer", ""))(model).shape == value.shape
    except AttributeError:
        return False


def load_model(model: PathLike, task: str | None = None) -> tuple[UniterPreTrainedModel, UniterProcessor]:
    """A trained checkpoint's model, in evaluation mode, and its processor. A LoRA adapter comes merged into its base.

    Args:
        model: A folder, a Hub name, `starter`, or a checkpoint file of the original's.
        task: Another task that the checkpoint does without training: `retrieval` for a pre-trained one.
    """
    loaded, checkpoint = load_to_run(model, task)
    checkpoint.identify(loaded)
    return loaded, checkpoint.processor


def load_to_run(model: PathLike, task: str | None) -> tuple[UniterPreTrainedModel, Checkpoint]:
    checkpoint = read_checkpoint(located(model, task))
    trained_for = checkpoint.config.task
    entry = task_to_run(model, trained_for, task)
    checkpoint.config.task = entry.name
    loaded = checkpoint.ready(entry.model_class)
    lacking = [name for name in loaded.new_weights if entry.name == trained_for or name.startswith(ENCODER)]
    if not is_original(model):  # the original's files lack weights that their task never uses
        require_none_lacking(model, lacking)
    if loaded.new_weights and entry.name != trained_for:
        logger.info("Zero-shot: %s is derived from the pre-training heads.", summarise_weights(loaded.new_weights))
    return loaded.eval(), checkpoint


def require_none_lacking(model: PathLike, weights: Sequence[str]) -> None:
    if weights:
        raise UserError(
            f"{model} lacks weights of {summarise_weights(weights)}, which its config or tokenizer calls for. "
            f"Copy it again, or train them with `uniter train`."
        )


def task_to_run(model: PathLike, trained_for: str | None, wanted: str | None) -> Task:
    entry = get_task(wanted or trained_for or "pretrain")
    if trained_for not in (entry.name, *entry.also_runs):
        state = "has no task head" if trained_for is None else f"was trained for {trained_for}, not {entry.name}"
        raise UserError(f"{model} {state}. Fine-tune it first: uniter train {wanted or 'TASK'} --model {model} …")
    return entry


def is_original(source: PathLike) -> bool:
    return os.path.exists(source) and not has_config(source)


def require_finished(name: PathLike) -> None:
    if Path(name, RUN).exists() and not Path(name, CONFIG).exists():
        raise UserError(f"The run in {name} is unfinished. Run its command again, or name one of its checkpoints.")


def read_checkpoint(
    source: PathLike, original_config: PathLike | None = None, tokenizer: str | None = None
) -> Checkpoint:
    """`tokenizer` is taken as that of weights which have none, and replaces that of any others."""
    require_finished(folder := os.path.abspath(local_folder(source := located(source))))
    name = folder if os.path.exists(source) else str(source)
    if is_original(name):
        checkpoint, tokenizer = _read_original(name, original_config, tokenizer or CASED_TOKENIZER), None
    elif find_file(folder, ADAPTER_CONFIG):
        checkpoint = _read_adapter(name, Path(folder))
    elif isinstance(config := _any_config(folder), UniterConfig):
        checkpoint = _read_own(name, folder)
    else:
        with reading(name, _PARSERS_RAISE):
            has_words = any(find_file(folder, file) for file in _TOKENIZER_FILES)
            words_from = model_folder(tokenizer, needs=TOKENIZER) if tokenizer and not has_words else None
            checkpoint = read_text_model(name, folder, config, words_from)
    if tokenizer is not None:
        checkpoint = with_tokenizer(checkpoint, tokenizer)
    if broken := [key for key, value in checkpoint.state.items() if not value.sum().isfinite()]:
        raise UserError(
            f"{name} has NaN or infinite weights in {summarise_weights(broken)}: its training diverged, or the file "
            f"is damaged. Use an earlier checkpoint, or copy it again."
        )
    words = checkpoint.processor.tokenizer
    if words.vocab_size <= checkpoint.config.vocab_size < len(words):  # added tokens get new rows
        checkpoint.config.vocab_size, checkpoint.read_as = len(words), None
    return checkpoint


def read_config(name: PathLike) -> UniterConfig:
    if not isinstance(config := _any_config(name), UniterConfig):
        raise UserError(f"{name} is not a UNITER checkpoint, but a {config.model_type} model.")
    if not config.converted and (card := find_file(name, CARD)):
        config.converted = CONVERTED.encode() in card.read_bytes()  # in format 1, only the card says so
    return config


def read_processor(name: PathLike, config: UniterConfig) -> UniterProcessor:
    if not find_file(name, PROCESSOR):
        raise UserError(f"{name} has no processor. Save one beside the weights: `processor.save_pretrained(...)`.")
    with reading(name, _PARSERS_RAISE):
        processor = UniterProcessor.from_pretrained(name, trust_remote_code=False)
    require_own_tokenizer(processor.tokenizer, name, config.vocab_size)
    return processor


def _any_config(name: PathLike) -> PreTrainedConfig:
    with reading(name, _PARSERS_RAISE):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def _read_own(name: str, folder: str) -> Checkpoint:
    if is_export(folder):
        raise UserError(f"{name} is an ONNX export, which only predicts. Give the checkpoint that it came from.")
    config = read_config(folder)
    processor = read_processor(folder, config)
    task = _saved_task(config)
    with reading(name):
        model, info = (task.model_class if task else UniterModel).from_pretrained(
            folder, config=config, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
        )
    if misfits := [key for key, *_ in info["mismatched_keys"]]:
        raise UserError(f"{CONFIG} of {name} does not fit the weights of {summarise_weights(misfits)}. Restore it.")
    model.config.task, prefix = (task.name, "") if task else (None, ENCODER)
    state = {prefix + key: value for key, value in model.state_dict().items() if key not in info["missing_keys"]}
    checkpoint = Checkpoint(name, model.config, state, processor)
    checkpoint.read_as = model
    return checkpoint


def _saved_task(config: UniterConfig) -> Task | None:
    """The class that saved it decides. If no task has that class, it is a subclass of the named task's."""
    if UniterModel.__name__ in config.architectures:
        return None
    named = [get_task(config.task)] if config.task else []
    of_class = [task for task in (*named, *TASKS.values()) if task.model_class.__name__ in config.architectures]
    return next(iter(of_class or named), None)


def _read_adapter(name: str, folder: Path) -> Checkpoint:
    config = read_config(folder) if find_file(folder, CONFIG) else None
    base = find_base(folder, config.__dict__.pop("base_digest", None) if config else None, read_checkpoint)
    with reading(folder, (ValueError, TypeError, KeyError, RuntimeError)):  # PEFT's, on a config or sizes that misfit
        config, state = merge_adapter(folder, base, config)
    processor = read_processor(folder, config) if find_file(folder, PROCESSOR) else base.processor
    return Checkpoint(name, config, state, processor, base.sources)


def _read_original(name: str, config: PathLike | None, tokenizer: str) -> Checkpoint:
    model, processor, report = open_original(name, config, tokenizer=tokenizer)
    prefix = "" if model.task else ENCODER
    state = {prefix + key: value.detach() for key, value in model.named_parameters() if key not in report.new}
    if REGION_PROJECTION not in state:  # an `-init` file has seen no features, so it takes any
        processor.extractor = None
    return Checkpoint(name, model.config, state, processor)


def convert_checkpoint(
    checkpoint: PathLike,
    output_dir: PathLike,
    *,
    config: Config = None,
    answers: Answers = None,
    tokenizer: PathLike = CASED_TOKENIZER,
    weights: PathLike | None = None,
) -> dict[str, object]:
    """Write a checkpoint of the original release, VILLA or MMF as an ordinary one, and report on its keys.

    Args:
        checkpoint, config: As for `load_original_checkpoint`.
        output_dir: Where to write it. Only an earlier conversion there is replaced.
        answers: VQA's answer list; by default the run folder's ans2label.json.
        tokenizer: A local copy of the cased BERT tokenizer, for machines without the Hub.
        weights: The bottom-up detector to read photos with: a Hub name or a file.
    """
    output = OwnedFolder(output_dir, "convert", [checkpoint, config, answers, tokenizer, weights])
    output.require_free([CONFIG, PROCESSOR, WEIGHTS])
    with output.draft() as draft:
        model, processor, report = open_original(checkpoint, config, answers, tokenizer)
        if weights is not None:
            detector = os.path.abspath(weights) if os.path.exists(weights) else str(weights)
            processor.extractor = UNITER_FEATURES | {"weights": detector}
        model.save_pretrained(draft)
        processor.save_pretrained(draft)
        facts = {"Converted from": code(public_name(str(checkpoint).partition("?")[0]))}
        if report.new:
            facts["Not in that file, and so untrained"] = code(summarise_weights(report.new))
        write_card(draft, Origin(STORY, facts, licence=LICENCE), str(Path(output_dir).absolute()))
        output.install(draft, last=CONFIG, stale=output.recorded_files())
    return {
        "output_dir": str(output_dir),
        "task": model.task,
        "class": type(model).__name__,
        "parameters": model.num_parameters(),
        "keys_loaded": len(report.loaded),
        "keys_unused": report.unused,
        "keys_unexplained": report.unexplained,
        "newly_initialised": report.new,
    }
