"""What is fitted before training: anchoring and the linear path for a text model, and new names for the starter."""

import copy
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
from transformers import get_linear_schedule_with_warmup

from ..checkpoints.checkpoint import ENCODER, Checkpoint
from ..checkpoints.hub_files import PROCESSOR, find_file, local_folder
from ..checkpoints.loading import read_checkpoint, read_config
from ..data.examples import Examples
from ..data.shards import cells_at
from ..data.tables import label_indices, plain_label
from ..model.additions import Pair
from ..model.binding import Binding
from ..model.configuration_uniter import UNNAMED_LABELS, Additions, GroundingEntry, UniterConfig
from ..model.grounding import Grounding, Network, Truth
from ..model.linear_path import LinearPath, SentenceEncoder, VqaShortcut, modality_means
from ..model.modeling_uniter import (
    UniterForPreTraining,
    UniterModel,
    UniterPreTrainedModel,
    classification_loss,
    contrastive_loss,
    with_label_offsets,
)
from ..model.packing import PhotoInputs, TextInputs
from ..model.reading import PIECE, PLURAL
from ..model.shared_space import COSINE_SCALE, EVEN_COSINE, AnswerVectors, LabelScore
from ..model.transfer import REGION_PROJECTION
from ..processing.model_names import HubOptions
from ..processing.processing_uniter import UniterProcessor
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..sentences.layout import PERSON, plain_names
from ..tasks.collator import Collator
from ..tasks.recall import UNWEIGHED, Shortlist, Shortlists, embed_photos, embed_texts, in_order
from ..tasks.running import Inputs, on_device
from ..tasks.task import Settings

logger = logging.getLogger(__name__)

# For a start from a text model
ANCHORING_PHOTOS, BOX_PHOTOS, COUNTED_ROWS, SHORTCUT_ROWS = 4096, 256, 20_000, 512
RIDGE = 0.1  # of a standardised feature's variance
MOST_PHOTOS, MOST_TEXTS = 32_768, 131_072  # of a table; beyond them, a sample
TRIAL_SHARE, TRIAL_PHOTOS = 0.1, 32  # to judge a refit on, and the fewest photos that can spare it
BATCH, TEMPERATURE = 512, 0.06
TEXT_DROPOUT, PHOTO_DROPOUT = 0.1, 0.5
TEXT_RATE, PHOTO_RATE, WEIGHT_DECAY = 1e-3, 4e-3, 0.1
FEATURE_LENGTH, CLASS_LENGTHS = 20.0, (8.0, 6.0, 6.0)  # of each block of `LinearPath.pool`, as the map sees it

# For the starter and its descendants
PROBED_ROWS, PROBED_TEXTS, ROWS_AT_ONCE = 20_000, 4000, 256
BY_ANSWER = ("vqa_output.3.", f"{AnswerVectors.name}.")  # the weights with a row for each answer
LABEL_PROBE = f"{LabelScore.name}.probe.weight"
MOST_WORDS, SAMPLED = 8000, 1000
LOOK_GAIN, PLACE_GAIN, EVIDENCE_STD = 0.15, 0.3, 0.015
PULLS, GUESS_SHARES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.3, 3.0), (0.0, 0.5, 1.0)
FOLDS, MOST_TRIED = 5, 1500
BIAS_SCALE = 0.3  # as a feature, so that the bias is pulled less than the weights


def sample(count: int, most: int) -> np.ndarray:
    """The same `most` of so many places, every time."""
    return np.random.default_rng(0).permutation(count)[:most]


@torch.no_grad()
def anchor(model: UniterPreTrainedModel, collator: Collator, examples: Examples) -> None:
    """New weights begin fitted to the data, instead of at random."""
    if REGION_PROJECTION in model.new_weights:
        _centre_box_term(model, examples)
        if isinstance(model, UniterForPreTraining):
            _anchor_region_projection(model, collator, examples)
    if "vqa_output.3.bias" in model.new_weights:
        model.get_parameter("vqa_output.3.bias").copy_(answer_frequencies(collator, examples).logit())
    if "shortcut.answers.3.weight" in model.new_weights:
        _standardise_shortcut(model, collator, examples)


def answer_frequencies(collator: Collator, examples: Examples) -> torch.Tensor:
    """Without them as a start, a short run is spent learning that most answers are rare."""
    rows = sample(len(examples), COUNTED_ROWS)
    parts = np.array_split(rows, len(rows) // 512 + 1)
    return (torch.stack([collator.labels(examples, part).sum(0) for part in parts]).sum(0) + 0.5) / (len(rows) + 1)


def _anchor_region_projection(model: UniterPreTrainedModel, collator: Collator, examples: Examples) -> None:
    """Ridge regression from region features to the IDF-weighted mean word embedding of the photo's captions."""
    photos = sample(len(examples.keys), ANCHORING_PHOTOS)
    text, image = model.uniter.embeddings, model.uniter.img_embeddings
    targets = _caption_vectors(text.word_embeddings.weight.cpu(), collator, examples, photos)

    width = model.config.region_feature_size
    total, gram = torch.zeros(width, dtype=torch.float64), torch.zeros(width, width, dtype=torch.float64)
    cross, target_total = torch.zeros(width, targets.shape[1], dtype=torch.float64), torch.zeros_like(targets[0])
    count = 0
    for start in range(0, len(photos), 64):
        part = examples.read_photos(photos[start : start + 64])
        features = torch.cat([regions.features for regions in part]).double()
        wanted = targets[start : start + 64].repeat_interleave(torch.tensor([len(regions) for regions in part]), dim=0)
        total, target_total, count = total + features.sum(0), target_total + wanted.sum(0), count + len(features)
        gram += features.T @ features
        cross += features.T @ wanted
    mean = total / count
    covariance = gram / count - mean.outer(mean)
    penalty = RIDGE * covariance.diagonal().clamp(min=1e-4 * float(covariance.diagonal().mean()) + 1e-12)
    weight = torch.linalg.solve(covariance + penalty.diag(), cross / count - mean.outer(target_total / count)).T
    if weight.std() < 1e-9:  # all photos have the same words: there is nothing to anchor to
        return
    weight *= model.config.initializer_range / weight.std()  # a LayerNorm follows, so only the optimiser sees the scale

    image.img_linear.weight.copy_(weight)
    image.img_linear.bias.copy_(-weight @ mean)
    image.LayerNorm.load_state_dict(text.LayerNorm.state_dict())


def _standardise_shortcut(model: UniterPreTrainedModel, collator: Collator, examples: Examples) -> None:
    rows = sample(len(examples), SHORTCUT_ROWS)

    def work(places: np.ndarray) -> torch.Tensor:
        batch = on_device(model, collator.inputs(examples, rows[places]))
        return modality_means(*model.uniter.embed(TextInputs.of(batch), PhotoInputs.of(batch)))

    means = in_order(model, collator.lengths(examples, rows), work)
    spread = means.std(0, correction=0)
    VqaShortcut.on(model).standardiser.fit(means.mean(0), torch.where(spread > 1e-3, 1 / spread, 1.0))
    model.get_parameter("shortcut.answers.3.weight").zero_()  # a trained head starts with the same answers


def _centre_box_term(model: UniterPreTrainedModel, examples: Examples) -> None:
    """Uncentred, the box term is mostly what all boxes share, and places are told apart only after long training."""
    image, photos = model.uniter.img_embeddings, sample(len(examples.keys), BOX_PHOTOS)
    centre = torch.cat([regions.positions for regions in examples.read_photos(photos)]).mean(0)
    image.pos_linear.bias.copy_(-image.pos_linear.weight @ centre.to(image.pos_linear.weight))


def _caption_vectors(
    embeddings: torch.Tensor, collator: Collator, examples: Examples, photos: np.ndarray
) -> torch.Tensor:
    words: dict[int, list[int]] = {photo: [] for photo in photos.tolist()}
    rows = np.flatnonzero(np.isin(examples.photos[:, 0], photos))
    for photo, ids in zip(examples.photos[rows, 0].tolist(), cells_at(collator.tokens(examples), rows), strict=True):
        words[photo] += ids
    documents = torch.tensor([word for ids in words.values() for word in set(ids)], dtype=torch.long)
    rarity = ((len(photos) + 1) / (documents.bincount(minlength=len(embeddings)) + 0.5)).log()
    vectors = [rarity[ids] @ embeddings[ids].float() / rarity[ids].sum().clamp(min=1e-6) for ids in words.values()]
    return torch.stack(vectors).double()


def fit_linear_path(model: UniterPreTrainedModel, collator: Collator, corpora: Sequence[Examples], steps: int) -> None:
    """A start's own path stays, unless a fit to most of the photos beats it on the others."""
    logger.info("Fitting the linear path.")
    path, is_new = LinearPath.on(model), f"{LinearPath.name}.text_bank" in model.new_weights

    def fitted(*parts: Examples) -> LinearPath:
        return _fitted_path(path, *_pair_features(model, collator, parts), steps, is_new)

    def recall(path: LinearPath, pairs: Examples) -> float:
        shortlist = Shortlist(model, path, UNWEIGHED)
        texts = embed_texts(model, collator, pairs, shortlist.text_vectors)
        photos = embed_photos(model, collator, pairs, shortlist.photo_vectors)
        return Shortlists.of_vectors(texts, photos).recalls(pairs.photos[:, 0])["mean_recall"]

    def refit_gains(examples: Examples) -> bool:
        seen, unseen = examples.split_by_photo(min(TRIAL_SHARE, BATCH / len(examples.keys)))
        return recall(fitted(seen), unseen) > recall(path, unseen)

    if is_new or (len(corpora[0].keys) >= TRIAL_PHOTOS and refit_gains(corpora[0])):
        path.load_state_dict(fitted(*corpora).state_dict())
    else:
        logger.info("Keeping the checkpoint's linear path: these pairs are not shown to improve it.")


def _pair_features(
    model: UniterPreTrainedModel, collator: Collator, corpora: Sequence[Examples]
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The texts and the photos as the path takes them, and the place of each text's photo."""
    encoder, path = SentenceEncoder.on(model), LinearPath.on(model)

    def pool(batch: Inputs) -> torch.Tensor:
        return path.pool(PhotoInputs.of(batch), batch.get("region_classes"))

    sentences, pooled, photo_of_text = [], list[torch.Tensor](), []
    for examples in corpora:
        rng = np.random.default_rng(0)
        rows = np.flatnonzero(np.isin(examples.photos[:, 0], rng.permutation(len(examples.keys))[:MOST_PHOTOS]))
        if len(rows := np.sort(rng.permutation(rows)[:MOST_TEXTS])) < len(examples):
            examples = examples.select(rows)
        photo_of_text.append(torch.tensor(examples.photos[:, 0], dtype=torch.long) + sum(map(len, pooled)))
        sentences.append(embed_texts(model, collator, examples, lambda batch: encoder.vectors(TextInputs.of(batch))))
        pooled.append(embed_photos(model, collator, examples, pool))
    return torch.cat(sentences), torch.cat(pooled), torch.cat(photo_of_text)


@torch.no_grad()
def _fitted_path(
    start: LinearPath, texts: torch.Tensor, photos: torch.Tensor, photo_of_text: torch.Tensor, steps: int, afresh: bool
) -> LinearPath:
    """A copy of `start`, fitted by InfoNCE under heavy dropout."""
    path, generator = copy.deepcopy(start), torch.Generator().manual_seed(0)
    text_centre, photo_centre = texts.mean(0), photos.nanmean(0).nan_to_num()
    texts, photos = texts - text_centre, (photos - photo_centre).nan_to_num()
    text_scale, photo_scale = _block_scale(texts, 1.0), _photo_scale(photos, path)
    texts, photos = texts * text_scale, photos * photo_scale

    size, width = texts.shape[1], photos.shape[1]
    if afresh:
        noise = (torch.rand(size, width + 1, generator=generator) * 2 - 1) * width**-0.5
        text_map, photo_map = [torch.eye(size), torch.zeros(size)], [noise[:, 1:].clone(), noise[:, 0].clone()]
    else:
        text_map = _for_scaled(path.text_map, text_centre, text_scale)
        photo_map = _for_scaled(path.photo_map, photo_centre, photo_scale)

    order, counts = photo_of_text.argsort(stable=True), photo_of_text.bincount()
    firsts = counts.cumsum(0) - counts

    def dropped(values: torch.Tensor, rate: float) -> torch.Tensor:  # alike on every process
        return values * (torch.rand(values.shape, generator=generator) >= rate) / (1 - rate)

    rates = ((text_map, TEXT_RATE), (photo_map, PHOTO_RATE))
    groups = [{"params": [tensor.requires_grad_() for tensor in tensors], "lr": rate} for tensors, rate in rates]
    optimizer = torch.optim.AdamW(groups, fused=True, weight_decay=WEIGHT_DECAY)
    schedule = get_linear_schedule_with_warmup(optimizer, 0, steps)
    with torch.enable_grad():
        for _ in range(steps):
            chosen = torch.randperm(len(photos), generator=generator)[:BATCH]
            rows = order[firsts[chosen] + torch.randint(2**31, chosen.shape, generator=generator) % counts[chosen]]
            text = functional.normalize(functional.linear(dropped(texts[rows], TEXT_DROPOUT), *text_map))
            photo = functional.normalize(functional.linear(dropped(photos[chosen], PHOTO_DROPOUT), *photo_map))
            contrastive_loss(text @ photo.T / TEMPERATURE, torch.eye(len(chosen))).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

    for layer, (weight, bias), centre, scale, inputs, bank in (
        (path.text_map, text_map, text_centre, text_scale, texts, path.text_bank),
        (path.photo_map, photo_map, photo_centre, photo_scale, photos, path.photo_bank),
    ):
        layer.weight.copy_(weight * scale)
        layer.bias.copy_(bias - (weight * scale) @ centre)
        drawn = inputs[torch.randperm(len(inputs), generator=generator)[: len(bank)]]
        bank.zero_()[: len(drawn)].copy_(functional.normalize(functional.linear(drawn, weight, bias)))
    path.photo_centre.copy_(photo_centre)
    return path


def _photo_scale(centred: torch.Tensor, path: LinearPath) -> torch.Tensor:
    """Features are standardised one by one. Classes are not, since a rare class would be blown up."""
    blocks = centred.split([path.feature_size] * 2 + [path.classes] * 3, dim=1)
    scales = []
    for block in blocks[:2]:
        spread = block.std(0, correction=0)
        spread = spread.clamp(min=0.1 * float(spread.mean()) + 1e-5)
        scales.append(_block_scale(block / spread, FEATURE_LENGTH) / spread)
    return torch.cat([*scales, *map(_block_scale, blocks[2:], CLASS_LENGTHS)])


def _for_scaled(layer: nn.Linear, centre: torch.Tensor, scale: torch.Tensor) -> list[torch.Tensor]:
    """The same map, for inputs that are centred and scaled."""
    weight, bias = layer.weight.cpu(), layer.bias.cpu()
    return [torch.where(scale > 0, weight / scale, 0.0), bias + weight @ centre]


def _block_scale(centred: torch.Tensor, length: float) -> torch.Tensor:
    """For each column, the one factor that gives the rows this root-mean-square length; 0 if they are all alike."""
    found = float(centred.square().sum(1).mean().sqrt())
    return torch.full(centred.shape[1:], length / found if found > 1e-5 else 0.0)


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
    elif classes != start.config.entries["aligned"]["classes"]:
        if model.config.is_grounded:
            _name_classes(model, processor, start)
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
    folder, labels = local_folder(source, **hub), model.config.labels
    stored = read_config(folder)
    if (stored.task, stored.labels) == (model.task, labels) or not find_file(folder, PROCESSOR):
        return
    start = read_checkpoint(folder)
    has_names = len(labels) > 1 and labels[0] != UNNAMED_LABELS[0] and start.processor.extractor is not None
    if AnswerVectors.is_on(model) and has_names:
        model.get_parameter("vqa_output.3.weight").zero_()
        _start_answers(model, start, start.processor, torch.full([len(labels)], 1 / len(labels)))
    if LabelScore.is_on(model) and has_names:
        bias = torch.full([len(labels)], -COSINE_SCALE * EVEN_COSINE)
        _set_probe(model, {"weight": _label_guess(model, start.processor), "bias": bias})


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
    whole_words = [int(i) for i in frequent if counts[i] and tokens[i].isalpha() and len(tokens[i]) > 1]
    chosen = whole_words[: len(vocabulary.vectors) - 1]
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
        priors = np.log(counts + 0.1) - np.log(counts.mean())
        model.get_parameter("cls.predictions.bias")[: len(counts)] = torch.from_numpy(priors)


def _name_classes(model: UniterPreTrainedModel, processor: UniterProcessor, start: Checkpoint | None = None) -> None:
    """Fill in the detector's classes. Those that the detector of `start` had too keep what it learnt."""
    classes, table = Grounding.on(model.uniter).classes, model.uniter.get_input_embeddings().weight
    names = plain_names(model.config.entries["aligned"]["classes"])[1:]
    classes.vectors.copy_(processor.text_features([name or "" for name in names]))
    classes.middles.copy_(classes.vectors)
    if PERSON in names:
        classes.middles[names.index(PERSON)] = processor.text_features(["man", "woman"]).mean(0)
    for place, name in enumerate(names):
        ids = processor.tokenizer(name or "", add_special_tokens=False)["input_ids"]
        spelling = functional.normalize(functional.layer_norm(table[ids], table.shape[1:]).sum(0), dim=0)
        classes.spellings[place] = spelling * table.shape[1] ** 0.5
    if start is not None:
        known = plain_names(start.config.entries["aligned"]["classes"])[1:]
        for part, (place, name) in product(("is_new", "readings", "traits"), enumerate(names)):
            learnt, fresh = start.state[f"uniter.grounding.classes.{part}"], float(part == "is_new")
            getattr(classes, part)[place] = learnt[known.index(name)] if name and name in known else fresh
    model.new_weights = sorted({*model.new_weights, "uniter.grounding.classes.vectors"})


def _start_labels(model: UniterPreTrainedModel, collator: Collator, examples: Examples) -> None:
    logger.info("Fitting a probe on the dual encoder's vectors.")
    rows = np.sort(sample(len(examples), PROBED_ROWS if examples.is_empty("text") else PROBED_TEXTS))
    parts = (collator.inputs(examples, part) for part in np.array_split(rows, len(rows) // ROWS_AT_ONCE + 1))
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
    inputs = functional.pad(features - centre, (0, 1), value=BIAS_SCALE)
    guess = functional.pad(guess, (0, 1))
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
                logits = inputs[tried[aside]] @ weight.T
                losses[share, pull] += float(classification_loss(logits, labels[tried[aside]], config))
    share, pull = min(losses, key=losses.__getitem__)
    weight = fitted(np.arange(len(inputs)), pull, share) * spread
    return {"weight": weight[:, :-1], "bias": BIAS_SCALE * weight[:, -1] - weight[:, :-1] @ centre + level}
