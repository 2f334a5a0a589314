"""What a run's folder and its model card say of it."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import Trainer

from ..checkpoints.card_text import code, public_name
from ..checkpoints.cards import Origin
from ..data.examples import Examples
from ..runtime.provenance import command, hardware, versions
from .arguments import examples_per_update, own_options
from .stream import Corpus

ARGUMENTS = (
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "optim", "label_smoothing_factor"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "max_grad_norm", "seed"),
)
_NOT_RESULTS = r"(runtime|_per_second|preparation_time|^epoch)$"


def describe_run(trainer: Trainer) -> Origin:
    """Of a `UniterTrainer`'s present weights."""
    model, state = trainer.model, trainer.state
    results = {
        data: {
            name: float(value)
            for name, value in figures.items()
            if not re.search(_NOT_RESULTS, name) and isinstance(value, int | float)
        }
        for data, figures in trainer.progress.results.get(state.global_step, {}).items()
    }
    story, settings = f"It was trained here for {state.global_step:,} updates.", _settings(trainer)
    if (
        (trainer.keep_best or trainer.args.load_best_model_at_end)
        and state.best_global_step
        and not trainer.is_in_train
    ):
        story += f" These are its weights after {state.best_global_step:,}, which did best on the validation data."
        settings["metric_for_best_model"] = trainer.args.metric_for_best_model
    facts = {"Training data": _describe_corpora(trainer.corpora)} if trainer.corpora else {}
    record = provenance(trainer)
    machine = (", ".join(value) if isinstance(value, list) else value for value in record["hardware"].values())
    facts |= {
        "Command": code(shlex.join(map(_public_word, record["command"]))),
        "Versions": ", ".join(code(f"{name} {version}") for name, version in record["versions"].items()),
        "Hardware": "; ".join(
            f"{name.replace('_', ' ')} {code(its)}"
            for name, its in zip(record["hardware"], machine, strict=True)
            if its
        ),
    }
    if record["data"]:
        facts["Data digests"] = "; ".join(f"{code(name)}: {code(its[:16])}" for name, its in record["data"].items())
    return Origin(story, facts, model.name_or_path or None, settings, results)


def provenance(trainer: Trainer) -> dict[str, Any]:
    """A data digest changes with the rows and with their regions, but not when files move."""
    held_out = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, Mapping) else [trainer.eval_dataset]
    parts = {"training": [corpus.examples for corpus in trainer.corpora], "validation": held_out}
    data = {
        f"{role} {number}, {data_name(examples)}": examples.digest()
        for role, sets in parts.items()
        for number, examples in enumerate(sets, 1)
        if isinstance(examples, Examples)
    }
    return {"command": command(), "versions": versions(), "hardware": hardware(trainer.args.device), "data": data}


def _public_word(word: str) -> str:
    """A card is published, so of a path or an address it has only the end."""
    return "=".join(
        public_name(part) if re.search(r"[/\\]", part) else part for part in word.partition("?")[0].split("=")
    )


def _settings(trainer: Trainer) -> dict[str, object]:
    args, model, collator, own = trainer.args, trainer.model, trainer.data_collator, own_options(trainer.args)
    settings: dict[str, object] = (
        {"batch_tokens": own.batch_tokens} if own.batch_tokens else {"batch_size": examples_per_update(args)}
    )
    settings |= {"max_steps": trainer.state.max_steps, "head_lr_multiplier": own.head_lr_multiplier}
    settings |= {name: getattr(value := getattr(args, name), "value", value) for name in ARGUMENTS}
    settings["precision"] = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
    if adapter := getattr(model, "active_peft_config", None):
        settings["lora_rank"] = getattr(adapter, "r", None)
    if trainer.teacher is not None:
        settings["teacher"] = public_name(trainer.teacher.name)
        settings |= {"teacher_weight": own.teacher_weight, "teacher_temperature": own.teacher_temperature}
    known = model.config.to_dict() | getattr(collator, "__dict__", {}) | trainer.settings
    for name in trainer.task.settings if trainer.task else ():
        if isinstance(value := known.get(name), int | float | Mapping | str):
            settings[name] = public_name(value) if isinstance(value, str) else value
    if "answers" in known:  # a whole list would fill the card
        settings["answers"] = model.config.num_labels
    return settings


def data_name(examples: Examples) -> str:
    chunks = examples.table["source"].chunks
    sources = dict.fromkeys(name for chunk in chunks for name in chunk.unique().to_pylist())
    return " + ".join(" ".join(public_name(source).split()) for source in sources)


def _describe_corpora(corpora: Sequence[Corpus]) -> str:
    parts = (corpus.examples for corpus in corpora)
    return "; ".join(f"{code(data_name(part))}: {len(part):,} examples on {len(part.keys):,} photos" for part in parts)
