"""The model that a run starts from: a checkpoint fitted to a task and its data. `uniter shortlist` saves one."""

import copy
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from accelerate import PartialState
from transformers import AddedToken, PreTrainedTokenizerBase

from ..checkpoints.cards import code, derive_card
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.loading import read_checkpoint
from ..checkpoints.starter import STARTER, TEXT_MODEL, located, shared_space, suits_starter
from ..data.examples import Examples, TrainingInputs
from ..data.tables import TableSource, as_tables
from ..inference.opening import RegionsLike, load_examples
from ..model.additions import takes_aligned_inputs
from ..model.configuration_uniter import UNNAMED_LABELS, LinearPathEntry, ScoreWeightsEntry, UniterConfig
from ..model.linear_path import AnswerMatcher
from ..model.modeling_uniter import UniterPreTrainedModel
from ..model.transfer import REGION_PROJECTION, summarise_weights
from ..processing.extractor_base import require_same_extractor
from ..processing.processing_uniter import UniterProcessor
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.processes import on_main
from ..tasks.objective import MatchingCollator
from ..tasks.recall import has_shortlist
from ..tasks.registry import checked_settings, get_collator, get_task
from ..tasks.task import Settings, label_fields
from .fitting import aligned_entries, anchor, fit_aligned, fit_linear_path
from .reporting import data_name
from .run_folder import checkpoint_folder, install_model, require_room

logger = logging.getLogger(__name__)

FITTED_SETTINGS = ("anchored_start", "linear_steps", "vqa_shortcut")  # the starter needs none of them
LABEL_FIELDS = ("id2label", "label2id", "problem_type")
# Beside a cosine. At this weight the joint model changes the order as far as it is sure, and untrained not at all.
RERANK_WEIGHT = 0.03
SHORTLIST = {"linear_steps": 200}  # the settings of `uniter shortlist`
Device = torch.device | str


def start_model(
    examples: Examples | Sequence[Examples],
    model: PathLike | Checkpoint | None = None,
    *,
    validation: Examples | Sequence[Examples] = (),
    device: Device = "cpu",
    **settings: object,
) -> tuple[UniterPreTrainedModel, UniterProcessor]:
    """A model for the task of `examples`, with its additions fitted and ready to train, and its processor.

    Args:
        examples: The training examples, or those of each corpus. They give the task, the label names, the
            feature width and the extractor. The model is fitted to them, so split off validation rows first.
        model: A UNITER checkpoint of any task, or a text model of BERT's architecture. By default the starter on
            `aligned` regions, and MiniLM on any others.
        validation: Rows that were split off. A classifier takes the names of their labels, and nothing else.
        device: Where to fit the additions, and leave the model.
        settings: The task's settings, as in docs/tasks.md. If `model` has a linear path, those of the additions
            default to the `laptop` recipe's, as they do for `uniter train`.
    """
    corpora = [examples] if isinstance(examples, Examples) else list(examples)
    if model is None:
        is_suited = corpora[0].regions.without_photos or suits_starter(corpora[0].regions.extractor)
        model = STARTER if is_suited and not wants_text_model(settings) else TEXT_MODEL
    with torch.random.fork_rng(devices=[]):  # so that a seed gives the new weights that it gives the command
        start = model if isinstance(model, Checkpoint) else read_checkpoint(located(model, corpora[0].task))
    if "linear_path" in start.config.entries and not start.config.converted:
        task = get_task(corpora[0].task)
        added = [name for name, setting in task.settings.items() if setting.is_addition]
        settings = {name: value for name, value in task.recipes()["laptop"].items() if name in added} | settings
    aside = [validation] if isinstance(validation, Examples) else validation
    return prepare_model(corpora, start, settings, device, aside)


def wants_text_model(settings: Settings) -> bool:
    return any(map(settings.get, (*FITTED_SETTINGS, "grounding")))


def prepare_model(
    corpora: Sequence[Examples],
    start: Checkpoint,
    settings: Settings,
    device: Device = "cpu",
    aside: Sequence[Examples] = (),
) -> tuple[UniterPreTrainedModel, UniterProcessor]:
    """`start_model` with these settings and no others. All that is fitted gets `corpora`, and never `aside`."""
    first = next((corpus for corpus in corpora if corpus.num_classes), corpora[0])

    def united(parts: Sequence[Examples]) -> Examples:  # one corpus's regions stand for all
        return Examples(first.task, pa.concat_tables(part.table for part in parts), first.regions, first.extra)

    rows, task = united(corpora), get_task(first.task)
    settings = checked_settings(task, settings)
    task.require_targets(rows)
    source, processor = first.regions, copy.deepcopy(start.processor)
    if start.config.is_aligned or settings.get("grounding"):
        if fitted := next(filter(settings.get, FITTED_SETTINGS), None):
            raise UserError(f"`{fitted}` is for models that do not descend from the starter. Leave it out.")
        processor.extractor = processor.extractor if source.without_photos else shared_space(processor.extractor)
        processor.aligned = takes_aligned_inputs(task.model_class)
    found = None if source.without_photos else source.extractor
    require_same_extractor(processor.extractor, found, start.name, source.name)
    stated = {name: value for name, value in (found or {}).items() if value is not None}
    processor.extractor = (processor.extractor or {}) | stated or None

    config = copy.deepcopy(start.config)
    previous = start.config if start.config.task == task.name else None
    changes: dict[str, object] = {"task": task.name, "training_inputs": TrainingInputs.used_by(corpora).to_dict()}
    if previous is None:
        changes |= {"problem_type": None} | label_fields(UNNAMED_LABELS)
    if REGION_PROJECTION not in start.state:
        changes["region_feature_size"] = source.feature_size
    changes["vocab_size"] = _add_tokens(processor.tokenizer, task.added_tokens, config.vocab_size)
    changes |= {field.name: settings[field.name] for field in fields(UniterConfig) if field.name in settings}
    config.update(changes)
    if aside and task.labels_are_closed:  # a rare label may have all its rows there, and they must be scored
        every = task.configure(united([*corpora, *aside]), settings, previous)
        config.update({name: every[name] for name in LABEL_FIELDS if name in every})
        previous, settings = config, settings | {name: every[name] for name in every.keys() & task.settings}
    config.update(task.configure(rows, settings, previous))

    model = build_fitted(start, config, processor, corpora, settings, device)
    if model.new_weights:
        logger.warning("Newly initialised: %s.", summarise_weights(model.new_weights))
    return model, processor


def build_fitted(
    start: Checkpoint,
    config: UniterConfig,
    processor: UniterProcessor,
    corpora: Sequence[Examples],
    settings: Settings,
    device: Device,
) -> UniterPreTrainedModel:
    """The model of `config` with the additions that the settings ask for, fitted to the corpora."""
    task, steps = get_task(corpora[0].task), settings.get("linear_steps")
    first = next((corpus for corpus in corpora if corpus.num_classes), corpora[0])
    entries, stored = aligned_entries(start.config, config, first, settings), start.config.entries
    if task.name in AnswerMatcher.tasks:
        if settings.get("vqa_shortcut", "shortcut" in stored):
            entries["shortcut"] = {}
        if stored.get("matcher") == {"answers": config.labels_checksum} and "linear_path" in stored:  # no run adds one
            entries |= {"linear_path": stored["linear_path"], "matcher": stored["matcher"]}
    elif steps:
        entries["linear_path"] = stored.get("linear_path", LinearPathEntry(classes=first.num_classes or 0))
        entries["score_weights"] = ScoreWeightsEntry(encoder=0.0, rerank=RERANK_WEIGHT)
    elif "linear_path" in stored and "linear_steps" in task.settings:
        logger.info("Leaving the start's linear path behind: `linear_steps` is not set.")
    config.additions = dict(entries)
    model = start.build(task.model_class, config).to(device)
    collator = get_collator(task.name, processor, model.config, **settings)
    if has_additions := any(value and task.settings[name].is_addition for name, value in settings.items()):
        for examples in corpora:
            collator.check_once(examples)
    if config.is_aligned:
        fit_aligned(model, start, collator, corpora)
    if settings.get("anchored_start"):
        anchor(model, collator, corpora[0])
    if steps:
        fit_linear_path(model, collator, corpora, steps)
    if AnswerMatcher.is_on(model):  # beside one that knows the questions, the head would have little left to learn
        AnswerMatcher.on(model).rests_in_training = True
    if has_additions or task.names_its_logits:  # the latter come with an answer list, class weights or a probe
        model.fitted_to = np.concatenate([corpus.photo_hashes for corpus in corpora])
    return model


def search_by_encoder(config: UniterConfig) -> None:
    """For a run that teaches the encoder to embed texts and photos alone: those vectors then serve as a shortlist."""
    if not has_shortlist(config):
        config.additions = {**config.entries, "score_weights": ScoreWeightsEntry(encoder=1.0, rerank=RERANK_WEIGHT)}


def require_not_fitted(model: UniterPreTrainedModel, validation: Iterable[Examples]) -> None:
    """Refuse validation photos that `start_model` was given."""
    for examples in validation:
        if len(seen := np.flatnonzero(np.isin(examples.photo_hashes, getattr(model, "fitted_to", ())))):
            raise UserError(
                f"{examples.where_photo(seen[0])}: `start_model` fitted this model to {len(seen)} of the "
                f"{len(examples.keys)} validation photos, so the score would reward remembering them. Split first, and "
                f"call start_model(train, validation=validation)."
            )


def _add_tokens(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[str], vocab_size: int) -> int:
    """The size of the word table once the tokenizer has these tokens."""
    known = tokenizer.get_added_vocab()
    added = tokenizer.add_tokens([AddedToken(token, single_word=True) for token in tokens if token not in known])
    return min(vocab_size + added, max(vocab_size, len(tokenizer)))


def fit_shortlist(
    model: PathLike,
    data: TableSource,
    output_dir: PathLike,
    *,
    regions: RegionsLike,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
) -> dict[str, str]:
    """Save a copy of a checkpoint with a shortlist fitted to pairs, and its own weights untouched.

    Args:
        model: A pre-trained or retrieval checkpoint.
        data, regions, split, columns, encoding: As for `load_examples`.
        output_dir: Where the copy goes.
        overwrite: Replace a model that an earlier command saved there.
    """
    start = read_checkpoint(model)
    if start.config.task is None or "linear_steps" not in get_task(start.config.task).settings:
        raise UserError(f"{model} does not match texts to photos. Give a pre-trained or retrieval checkpoint.")
    folder = on_main(lambda: checkpoint_folder(output_dir, start.sources))
    on_main(lambda: require_room(folder, overwrite))
    examples = load_examples(start.config.task, as_tables(data, split, columns, "train", encoding), regions)
    require_same_extractor(start.processor.extractor, examples.regions.extractor, start.name, examples.regions.name)
    collator = MatchingCollator(start.processor, start.config)
    collator.check_once(examples)
    collator.require_negatives(examples)
    config, device = copy.deepcopy(start.config), PartialState().device
    fitted = build_fitted(start, config, start.processor, [examples], SHORTLIST, device).eval()

    def save() -> None:
        with folder.draft() as draft:
            start.processor.save_pretrained(draft)
            fitted.save_pretrained(draft)
            note = f"A shortlist for search was then fitted to {code(data_name(examples))}; no other weight changed."
            derive_card(model, draft, str(Path(output_dir).absolute()), note, keeps_results=False)
            install_model(folder, draft)

    on_main(save)
    return {"output_dir": str(output_dir)}
