"""What a model card says of a training run."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ..checkpoints.card_text import code, public_name
from ..checkpoints.cards import Origin
from ..data.examples import Examples
from ..tasks.task import Metrics
from .stream import Corpus

ARGUMENTS = (
    *("learning_rate", "head_lr_multiplier", "lr_scheduler_type", "warmup_steps", "max_steps", "optim"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "max_grad_norm", "seed"),
)


def describe_run(trainer: Any, results: Mapping[str, Metrics]) -> Origin:
    """`results` are those of the present weights, under `data_name`."""
    args, model, collator = trainer.args, trainer.model, trainer.data_collator
    settings = {"batch_tokens": args.batch_tokens} if args.batch_tokens else {"batch_size": args.examples_per_update}
    settings |= {name: getattr(value := getattr(args, name), "value", value) for name in ARGUMENTS}
    settings["precision"] = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
    if adapter := getattr(model, "active_peft_config", None):
        settings["lora_rank"] = getattr(adapter, "r", None)
    if trainer.teacher is not None:
        settings["teacher"] = public_name(trainer.teacher.name)
        settings |= {name: getattr(args, name) for name in ("teacher_weight", "teacher_temperature")}
    shaping = {f.name: getattr(collator, f.name) for f in dataclasses.fields(collator)}
    known = model.config.to_dict() | shaping | trainer.settings
    names = (*trainer.task.settings, "hidden_dropout_prob", "attention_probs_dropout_prob")
    settings |= {name: known[name] for name in names if isinstance(known.get(name), int | float | Mapping)}
    settings |= {name: public_name(known[name]) for name in names if isinstance(known.get(name), str)}
    if "answers" in settings:  # a whole list would fill the card
        settings["answers"] = model.config.num_labels

    step = trainer.state.global_step
    figures = {
        data: {name: float(value) for name, value in metrics.items() if not isinstance(value, str)}
        for data, metrics in results.items()
    }
    facts = {"Training data": _describe_corpora(trainer.corpora)} if trainer.corpora else {}
    if trainer.state.best_global_step and args.load_best_model_at_end:
        settings["metric_for_best_model"] = args.metric_for_best_model
    return Origin(f"It was trained here for {step:,} updates.", facts, model.name_or_path or None, settings, figures)


def data_name(examples: Examples) -> str:
    chunks = examples.table["source"].chunks
    sources = dict.fromkeys(name for chunk in chunks for name in chunk.unique().to_pylist())
    return " + ".join(" ".join(public_name(source).split()) for source in sources)


def _describe_corpora(corpora: Sequence[Corpus]) -> str:
    parts = (corpus.examples for corpus in corpora)
    return "; ".join(f"{code(data_name(part))}: {len(part):,} examples on {len(part.keys):,} photos" for part in parts)
