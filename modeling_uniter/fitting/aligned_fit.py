"""What a descendant of the starter needs for other data: a detector's classes, new answers, and a user's labels."""

import logging
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, cast

import numpy as np
import pyarrow.compute as pc
import torch
from sklearn.model_selection import GroupKFold
from torch import nn
from torch.nn import functional

from ..checkpoints.checkpoint import ENCODER, Checkpoint
from ..checkpoints.hub_files import local_folder
from ..checkpoints.loading import read_checkpoint
from ..data.examples import Examples
from ..model.additions import Pair
from ..model.binding import Binding
from ..model.configuration_uniter import UNNAMED_LABELS, Additions, GroundingEntry, UniterConfig
from ..model.grounding import Grounding, Network, Truth
from ..model.modeling_uniter import UniterModel, UniterPreTrainedModel, classification_loss, with_label_offsets
from ..model.packing import PhotoInputs, TextInputs
from ..model.reading import PIECE, PLURAL
from ..model.shared_space import COSINE_SCALE, EVEN_COSINE, AnswerVectors, LabelScore
from ..processing.model_names import HubOptions
from ..processing.processing_uniter import UniterProcessor
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..sentences.layout import PERSON, plain_names
from ..tasks.collator import Collator
from ..tasks.labels import label_indices, plain_label
from ..tasks.task import Settings
from .linear_fit import answer_frequencies, sample

logger = logging.getLogger(__name__)

PROBED_ROWS, PROBED_TEXTS = 20_000, 4000
PART = 256
BY_ANSWER = ("vqa_output.3.", f"{AnswerVectors.name}.")  # the weights with a row for each answer
LABEL_PROBE = f"{LabelScore.name}.probe.weight"
MOST_WORDS, SAMPLED = 8000, 1000
LOOK_GAIN, PLACE_GAIN, EVIDENCE_STD = 0.15, 0.3, 0.015
PULLS, GUESS_SHARES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.3, 3.0), (0.0, 0.5, 1.0)
FOLDS, MOST_TRIED = 5, 1500
BIAS_SCALE = 0.3  # as a feature, so that the bias is pulled less than the weights


def _name_vectors(encoder: UniterModel, processor: UniterProcessor, names: Sequence[str | None]) -> torch.Tensor:
    """What the binding makes of each class's name, and zeros for a class that nothing is to name."""
    words = processor.tokenizer([f"a {name or 'a'}" for name in names], padding=True, return_tensors="pt")
    ids, real = words["input_ids"].to(encoder.device), words["attention_mask"].bool().to(encoder.device)
    is_name = real & real.roll(-1, 1) & (torch.arange(ids.shape[1], device=ids.device) > 1)
    is_name[:, -1] = False
    meanings = Binding.on(encoder).meanings(encoder.get_input_embeddings()(ids), real)
    is_named = torch.tensor([name is not None for name in names], device=ids.device)
    return functional.normalize((meanings * is_name[..., None]).sum(1)) * is_named[:, None]


def aligned_entries(start: UniterConfig, config: UniterConfig, examples: Examples, settings: Settings) -> Additions:
    """What of the starter goes on the model of `config`, which is about to be built from a checkpoint with `start`."""
    regions = examples.regions
    if start.is_aligned:
        kept = Additions(grounding=start.entries["grounding"]) if start.is_grounded else {}
        return {"aligned": {"classes": regions.class_names or start.entries["aligned"]["classes"]}, **kept}
    if not settings.get("grounding"):
        return {}
    if not regions.class_names or (regions.extractor or {}).get("name") != "aligned":
        raise UserError(f"--grounding needs regions of the `aligned` extractor, unlike {regions.name}.")
    grounding = GroundingEntry(words=min(MOST_WORDS, config.vocab_size), tokens=config.vocab_size)
    return {"aligned": {"classes": regions.class_names}, "grounding": grounding}


@torch.no_grad()
def fit_aligned(
    model: UniterPreTrainedModel, start: Checkpoint, collator: Collator, corpora: Sequence[Examples]
) -> None:
    processor, classes = collator.processor, model.config.entries["aligned"]["classes"]
    if "uniter.grounding.vocabulary.rows" in model.new_weights:
        _start_grounding(model, collator, corpora)
    elif classes != (earlier := start.config.entries["aligned"]["classes"]):
        if model.config.is_grounded:
            _name_classes(model, processor, earlier, start.state)
        else:
            Binding.on(model.uniter).classes.copy_(_name_vectors(model.uniter, processor, plain_names(classes)[1:]))
            model.new_weights = sorted({*model.new_weights, "uniter.binding.classes"})
    if AnswerVectors.is_on(model):
        priors = AnswerVectors.on(model).priors
        _start_answers(model, start, processor, frequencies := answer_frequencies(collator, corpora[0]).to(priors))
        priors.copy_(priors.softmax(0).lerp(frequencies, 0.5).log())
    if LABEL_PROBE in model.new_weights:
        _start_labels(model, collator, corpora[0])


@torch.no_grad()
def start_from_names(model: UniterPreTrainedModel, source: PathLike, options: Mapping[str, Any]) -> None:
    """For `from_pretrained` with labels of one's own, and no data: the new head knows them by their names alone."""
    hub = {name: options[name] for name in ("subfolder", "revision", *HubOptions.__annotations__) if name in options}
    start, labels = read_checkpoint(local_folder(source, **hub)), model.config.labels
    has_names = len(labels) > 1 and labels[0] != UNNAMED_LABELS[0]
    if AnswerVectors.is_on(model) and has_names:
        model.get_parameter("vqa_output.3.weight").zero_()
        _start_answers(model, start, start.processor, torch.full([len(labels)], 1 / len(labels)))
    if LABEL_PROBE in model.new_weights:
        weight = _label_guess(model, start.processor) if has_names else 0 * model.get_parameter(LABEL_PROBE)
        _set_probe(
            model, {"weight": weight, "bias": torch.full([len(labels)], -COSINE_SCALE * EVEN_COSINE * has_names)}
        )


def _start_answers(
    model: UniterPreTrainedModel, start: Checkpoint, processor: UniterProcessor, frequencies: torch.Tensor
) -> None:
    """An answer that the start knew keeps its weights, wherever it is in the new list. Others start as rare ones."""
    vectors, known = AnswerVectors.on(model).vectors, label_indices(start.config.id2label)
    rows = torch.tensor([known.get(plain_label(answer), -1) for answer in model.config.labels])
    for name in (name for name in model.new_weights if name in start.state and not name.startswith(ENCODER)):
        stored = start.state[name]
        if name.startswith(BY_ANSWER):
            unknown = stored.median() if stored.ndim == 1 else torch.zeros_like(stored[0])
            stored = torch.cat([stored, unknown[None]])[rows]
        model.get_parameter(name).copy_(stored)
    if model.config.is_grounded and not vectors.any():
        model.get_parameter("vqa_output.3.bias").copy_(frequencies.logit(1e-6))
    if new := (~vectors.any(1)).nonzero()[:, 0].tolist():
        logger.info("Encoding %d new answers.", len(new))
        vectors[new] = processor.text_features([model.config.labels[place] for place in new]).to(vectors)


def _start_grounding(model: UniterPreTrainedModel, collator: Collator, corpora: Sequence[Examples]) -> None:
    """The reader begins as the text model, and regions enter at the scale of words, mostly by their evidence."""
    encoder, processor, grounding = model.uniter, collator.processor, Grounding.on(model.uniter)
    words, image, reader = encoder.embeddings, encoder.img_embeddings, grounding.reader
    reader.encoder.load_state_dict(encoder.encoder.state_dict())
    reader.LayerNorm.load_state_dict(words.LayerNorm.state_dict())
    reader.position_embeddings.weight.copy_(words.position_embeddings.weight + words.token_type_embeddings.weight[0])
    grounding.classes.readings.normal_(std=0.02)[:, -1] = -5
    _name_classes(model, processor)

    vocabulary = grounding.vocabulary
    tokens = processor.tokenizer.convert_ids_to_tokens(range(min(len(vocabulary.rows), len(processor.tokenizer))))
    used = np.concatenate([pc.list_flatten(collator.tokens(examples)).to_numpy() for examples in corpora])
    frequent = np.argsort(-(counts := np.bincount(used, minlength=len(tokens))), kind="stable")
    chosen = [int(i) for i in frequent if counts[i] and tokens[i].isalpha() and len(tokens[i]) > 1][
        : len(vocabulary.vectors) - 1
    ]
    logger.info("Encoding %d words.", len(chosen))
    pieces = [PLURAL if token in ("##s", "##es") else PIECE * token.startswith("##") for token in tokens]
    vocabulary.rows[: len(tokens)] = torch.tensor(pieces)
    vocabulary.rows[chosen] = torch.arange(1, len(chosen) + 1, device=model.device)
    vocabulary.vectors[1 : len(chosen) + 1] = vectors = processor.text_features([tokens[i] for i in chosen])

    seen = next(examples for examples in corpora if examples.num_classes)
    photos = collator.photos(seen, sample(len(seen.keys), SAMPLED))
    usual_photo = functional.normalize(torch.stack([photo.features[0].float() for photo in photos])).mean(0)
    grounding.perception.centres.copy_(torch.stack([usual_photo, vectors.mean(0)]))
    usual_text = collator.text_features(seen, sample(len(seen), SAMPLED)).mean(0)
    Truth.on(model).centres.copy_(torch.stack([usual_photo, usual_text]))
    for network in (module for module in grounding.modules() if isinstance(module, Network)):
        cast(nn.Linear, network[0]).reset_parameters()
        network.get_parameter("2.weight").zero_()

    for layer, norm, gain, values in (
        (image.img_linear, image.img_layer_norm, LOOK_GAIN, [photo.features.float() for photo in photos]),
        (image.pos_linear, image.pos_layer_norm, PLACE_GAIN, [photo.positions for photo in photos]),
    ):
        layer.bias.copy_(-layer.weight @ torch.cat(values).mean(0).to(layer.weight))
        norm.weight.fill_(gain)
    words.token_type_embeddings.weight[1].normal_(std=0.1)
    image.LayerNorm.weight.fill_(0.2)
    for layers in (grounding.word_input, grounding.region_input):
        for layer, spread in ((layers.hidden, 0.1), (layers.gate, 0.05), (layers.output, EVIDENCE_STD)):
            layer.weight.normal_(std=spread)
    grounding.class_input.weight.copy_(0.4 * torch.eye(model.config.hidden_size))
    grounding.member_input.weight.copy_(0.4 * torch.eye(model.config.hidden_size))
    if "cls.predictions.transform.dense.weight" in model.new_weights:  # a word's state is then its own best guess
        model.get_parameter("cls.predictions.transform.dense.weight").copy_(torch.eye(model.config.hidden_size))
        model.get_parameter("cls.predictions.bias")[: len(counts)] = torch.from_numpy(
            np.log(counts + 0.1) - np.log(counts.mean())
        )


def _name_classes(
    model: UniterPreTrainedModel,
    processor: UniterProcessor,
    earlier: Sequence[str] | None = None,
    state: Mapping[str, torch.Tensor] | None = None,
) -> None:
    """Fill in the detector's classes. Those that the start's `earlier` detector had keep what its `state` learnt."""
    classes, table = Grounding.on(model.uniter).classes, model.uniter.get_input_embeddings().weight
    names, known = plain_names(model.config.entries["aligned"]["classes"])[1:], plain_names(earlier or [""])[1:]
    classes.vectors.copy_(processor.text_features([name or "" for name in names]))
    classes.middles.copy_(classes.vectors)
    if PERSON in names:
        classes.middles[names.index(PERSON)] = processor.text_features(["man", "woman"]).mean(0)
    for place, name in enumerate(names):
        ids = processor.tokenizer(name or "", add_special_tokens=False)["input_ids"]
        spelling = functional.normalize(functional.layer_norm(table[ids], table.shape[1:]).sum(0), dim=0)
        classes.spellings[place] = spelling * table.shape[1] ** 0.5
        for part in ("is_new", "readings", "traits") if state else ():
            learnt = (
                state[f"uniter.grounding.classes.{part}"][known.index(name)]
                if state and name and name in known
                else None
            )
            getattr(classes, part)[place] = float(part == "is_new") if learnt is None else learnt
    model.new_weights = sorted({*model.new_weights, "uniter.grounding.classes.vectors"})


def _start_labels(model: UniterPreTrainedModel, collator: Collator, examples: Examples) -> None:
    logger.info("Fitting a probe on the dual encoder's vectors.")
    rows = np.sort(sample(len(examples), PROBED_ROWS if examples.is_empty("text") else PROBED_TEXTS))
    parts = (collator.inputs(examples, part) for part in np.array_split(rows, len(rows) // PART + 1))
    features = torch.cat([LabelScore.features(Pair(TextInputs.of(part), PhotoInputs.of(part))) for part in parts])
    labels, guess = collator.labels(examples, rows), _label_guess(model, collator.processor)
    _set_probe(model, fit_probe(features, labels, examples.photos[rows, 0], guess, model.config))


def _label_guess(model: UniterPreTrainedModel, processor: UniterProcessor) -> torch.Tensor:
    """The probe's weights that classify a photo as the dual encoder does, by the labels' names."""
    names = processor.text_features([f"a photo of {label}".replace("_", " ") for label in model.config.labels])
    return COSINE_SCALE * functional.pad(names, (0, names.shape[1]))


def _set_probe(model: UniterPreTrainedModel, state: Mapping[str, torch.Tensor]) -> None:
    """The Transformer then learns what the probe leaves."""
    LabelScore.on(model).probe.load_state_dict(state)
    for weight in model.get_submodule("classifier").parameters():
        weight.zero_()


def fit_probe(
    features: torch.Tensor, labels: torch.Tensor, photos: np.ndarray, guess: torch.Tensor, config: UniterConfig
) -> dict[str, torch.Tensor]:
    """The state of a linear layer that is pulled towards `guess`, labels × features, and not towards zero.

    So a label with few rows is known by its name, and one with many by them. Cross-validation sets the pull.
    """
    centre = features.mean(0)
    is_regression = config.problem_type == "regression"
    level, spread = (labels.mean(), labels.std(correction=0) + 1e-9) if is_regression else (0, 1)
    labels, guess = ((labels - level) / spread, 0 * guess) if is_regression else (labels, guess)
    inputs = torch.nn.functional.pad(features - centre, (0, 1), value=BIAS_SCALE)
    guess = torch.nn.functional.pad(guess, (0, 1))
    terms = config.num_labels if config.problem_type == "multi_label_classification" else 1

    def fitted(rows: np.ndarray, pull: float, share: float, start: torch.Tensor | None = None) -> torch.Tensor:
        change = (torch.zeros_like(guess) if start is None else start - share * guess).requires_grad_()
        optimizer = torch.optim.LBFGS([change], max_iter=40, history_size=10, line_search_fn="strong_wolfe")
        own = inputs[rows]

        @torch.enable_grad()
        def loss() -> torch.Tensor:
            optimizer.zero_grad()
            logits = with_label_offsets(own @ (share * guess + change).T, config)
            fit = classification_loss(logits, labels[rows], config) * len(rows) * terms
            (total := fit + pull / 2 * change.square().sum()).backward()
            return total

        optimizer.step(loss)
        return share * guess + change.detach()

    tried = np.arange(len(inputs))[:: len(inputs) // MOST_TRIED + 1]
    losses = dict.fromkeys(product(GUESS_SHARES[: 1 if is_regression else None], reversed(PULLS)), 0.0)
    if (folds := min(FOLDS, len(set(photos[tried])))) > 1:
        for kept, aside in GroupKFold(folds).split(tried, groups=photos[tried]):
            weight = None
            for share, pull in losses:
                weight = fitted(tried[kept], pull, share, None if pull == PULLS[-1] else weight)
                losses[share, pull] += float(
                    classification_loss(inputs[tried[aside]] @ weight.T, labels[tried[aside]], config)
                )
    share, pull = min(losses, key=losses.__getitem__)
    weight = fitted(np.arange(len(inputs)), pull, share) * spread
    return {"weight": weight[:, :-1], "bias": BIAS_SCALE * weight[:, -1] - weight[:, :-1] @ centre + level}
