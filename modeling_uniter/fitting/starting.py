"""The model that a run starts from: a checkpoint fitted to a task and its data."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import pyarrow as pa
from transformers import AddedToken

from ..checkpoints.loading import Checkpoint, read_checkpoint
from ..data.examples import Examples
from ..model.configuration_uniter import NO_SHORTLIST, UniterConfig
from ..model.transfer import REGION_PROJECTION, summarise_weights
from ..processing.extractor_base import require_same_extractor
from ..processing.processing_uniter import UniterProcessor
from ..runtime.files import PathLike
from ..tasks.anchoring import centre_box_term
from ..tasks.registry import checked_settings, get_collator, get_task
from ..tasks.settings import Settings
from ..tasks.task import label_fields

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def start_model(
    examples: Examples | Sequence[Examples], model: PathLike | Checkpoint = DEFAULT_MODEL, **settings: Any
) -> tuple[Any, UniterProcessor]:
    """A model for the task of `examples`, ready to train, and its processor.

    Args:
        examples: The training examples, or those of each corpus. They give the task, the label names, the
            feature width and the extractor.
        model: A UNITER checkpoint of any task, or a text model of BERT's architecture.
        settings: The task's settings, as in docs/tasks.md.
    """
    corpora = [examples] if isinstance(examples, Examples) else list(examples)
    first = next((corpus for corpus in corpora if corpus.num_classes), corpora[0])
    # Every corpus's rows decide the label names; one corpus's regions stand for all.
    rows = Examples(first.task, pa.concat_tables(corpus.table for corpus in corpora), first.regions, first.extra)
    task = get_task(first.task)
    settings = checked_settings(task, settings)
    task.require_targets(rows)
    start = model if isinstance(model, Checkpoint) else read_checkpoint(model)
    source, processor = first.regions, copy.deepcopy(start.processor)
    require_same_extractor(processor.extractor, source.extractor, start.name, source.name)
    stated = {name: value for name, value in (source.extractor or {}).items() if value is not None}
    processor.extractor = (processor.extractor or {}) | stated or None

    config = copy.deepcopy(start.config)
    previous = start.config if start.config.task == task.name else None
    changes: dict[str, Any] = {"task": task.name}
    if previous is None:
        changes |= {"problem_type": None, "vqa_shortcut": False} | label_fields(["LABEL_0", "LABEL_1"])
    if REGION_PROJECTION not in start.state:
        changes["region_feature_size"] = source.feature_size
    changes["vocab_size"] = _add_tokens(processor.tokenizer, task.added_tokens, config.vocab_size)
    changes |= {field.name: settings[field.name] for field in fields(UniterConfig) if field.name in settings}
    changes |= shortlist_fields(start.config, first, settings)
    config.update(changes | task.configure(rows, settings, previous))

    built = start.build(task.model_class, config)
    if built.new_weights:
        logger.warning("Newly initialised: %s.", summarise_weights(built.new_weights))
    if settings.get("anchored_start") or config.answer_matcher:
        collator = get_collator(task.name, processor, built.config, **settings)
        for check in (collator.check_features, collator.check_ids):
            check(first)
        task.fit_first(built, collator, first, settings)
        if settings.get("anchored_start"):
            task.anchor(built, collator, first, built.new_weights)
    if settings.get("centred_boxes") and REGION_PROJECTION in built.new_weights:
        centre_box_term(built, first)
    return built, processor


def shortlist_fields(start: UniterConfig, examples: Examples, settings: Settings) -> dict[str, Any]:
    """A shortlist goes on only into runs that fit it again or build on it: others would leave its weights stale."""
    if settings.get("answer_epochs") and start.linear_path:
        return NO_SHORTLIST | {"linear_path": True, "answer_matcher": True}
    if not settings.get("linear_steps"):
        if start.linear_path and (start.answer_matcher or "linear_steps" in get_task(examples.task).settings):
            logger.info("Leaving the start's linear path behind: neither `linear_steps` nor `answer_epochs` is set.")
        return NO_SHORTLIST
    classes = start.linear_classes if start.linear_path else examples.num_classes or 0
    return NO_SHORTLIST | {"linear_path": True, "linear_classes": classes}


def _add_tokens(tokenizer: Any, tokens: Sequence[str], vocab_size: int) -> int:
    """The size of the word table once the tokenizer has these tokens."""
    known = tokenizer.get_added_vocab()
    added = tokenizer.add_tokens([AddedToken(token, single_word=True) for token in tokens if token not in known])
    return min(vocab_size + added, max(vocab_size, len(tokenizer)))
