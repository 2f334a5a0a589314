"""What a descendant of the starter needs for other data: a detector's classes, new answers, and a user's labels."""

import logging
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import pyarrow.compute as pc
import torch
from torch import nn
from torch.nn import functional

from ..data.examples import Examples
from ..model.additions import Pair
from ..model.binding import Binding
from ..model.configuration_uniter import Additions, GroundingEntry, UniterConfig
from ..model.grounding import Grounding, Network, Truth
from ..model.modeling_uniter import UniterModel, UniterPreTrainedModel
from ..model.packing import PhotoInputs, TextInputs
from ..model.reading import PIECE, PLURAL
from ..model.shared_space import COSINE_SCALE, AnswerVectors, LabelScore
from ..processing.processing_uniter import UniterProcessor
from ..runtime.errors import UserError
from ..sentences.layout import PERSON, plain_names
from ..tasks.collator import Collator
from .anchoring import answer_frequencies
from .fitter import Fitter
from .label_probe import fit_probe
from .minimising import sample

logger = logging.getLogger(__name__)

PROBED_ROWS, PROBED_TEXTS = 20_000, 4000
PART = 256
MOST_WORDS, SAMPLED = 8000, 1000
LOOK_GAIN, PLACE_GAIN, EVIDENCE_STD = 0.15, 0.3, 0.015


def name_vectors(encoder: UniterModel, processor: UniterProcessor, names: Sequence[str | None]) -> torch.Tensor:
    """What the binding makes of each class's name, and zeros for a class that nothing is to name."""
    words = processor.tokenizer([f"a {name or 'a'}" for name in names], padding=True, return_tensors="pt")
    ids, real = words["input_ids"].to(encoder.device), words["attention_mask"].bool().to(encoder.device)
    is_name = real & real.roll(-1, 1) & (torch.arange(ids.shape[1], device=ids.device) > 1)
    is_name[:, -1] = False
    meanings = Binding.on(encoder).meanings(encoder.get_input_embeddings()(ids), real)
    is_named = torch.tensor([name is not None for name in names], device=ids.device)
    return functional.normalize((meanings * is_name[..., None]).sum(1)) * is_named[:, None]


class AlignedFitter(Fitter):
    earlier_classes: list[str] | None = None

    def entries(self, start: UniterConfig, config: UniterConfig, examples: Examples) -> Additions:
        if not start.is_aligned and self.settings.get("grounding"):
            if not examples.regions.class_names or (examples.regions.extractor or {}).get("name") != "aligned":
                raise UserError(
                    f"--grounding needs regions of the `aligned` extractor, unlike {examples.regions.name}."
                )
            grounding = GroundingEntry(words=min(MOST_WORDS, config.vocab_size), tokens=config.vocab_size)
            return {"aligned": {"classes": examples.regions.class_names}, "grounding": grounding}
        if not start.is_aligned:
            return {}
        own = start.entries["aligned"]["classes"]
        classes = examples.regions.class_names or own
        self.earlier_classes = own if classes != own else None
        kept = Additions(grounding=start.entries["grounding"]) if start.is_grounded else {}
        return {"aligned": {"classes": classes}, **kept}

    @torch.no_grad()
    def before_training(self, model: UniterPreTrainedModel, collator: Collator, corpora: Sequence[Examples]) -> None:
        processor = collator.processor
        if "uniter.grounding.vocabulary.rows" in model.new_weights:
            _start_grounding(model, collator, corpora)
        elif self.earlier_classes and model.config.is_grounded:
            _name_classes(model, processor, self.earlier_classes, model.start_classes)
        elif self.earlier_classes:
            names = plain_names(model.config.entries["aligned"]["classes"])[1:]
            Binding.on(model.uniter).classes.copy_(name_vectors(model.uniter, processor, names))
            model.new_weights = sorted({*model.new_weights, "uniter.binding.classes"})
        if AnswerVectors.is_on(model):
            vectors, priors = AnswerVectors.on(model).vectors, AnswerVectors.on(model).priors
            frequencies = answer_frequencies(collator, corpora[0]).to(priors)
            priors.copy_(priors.softmax(0).lerp(frequencies, 0.5).log())
            if model.config.is_grounded and not vectors.any():
                model.get_parameter("vqa_output.3.bias").copy_(frequencies.logit(1e-6))
            if new := (~vectors.any(1)).nonzero()[:, 0].tolist():
                logger.info("Encoding %d new answers.", len(new))
                vectors[new] = processor.text_features([model.config.labels[place] for place in new]).to(vectors)
        if LabelScore.is_on(model) and f"{LabelScore.name}.probe.weight" in model.new_weights:
            _start_labels(model, collator, corpora[0])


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
    names = collator.processor.text_features([f"a photo of {label}".replace("_", " ") for label in model.config.labels])
    guess = COSINE_SCALE * functional.pad(names, (0, names.shape[1]))
    probe = fit_probe(features, collator.labels(examples, rows), examples.photos[rows, 0], guess, model.config)
    LabelScore.on(model).probe.load_state_dict(probe)
    for weight in model.get_submodule("classifier").parameters():
        weight.zero_()
