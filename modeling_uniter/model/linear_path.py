"""The additions for models that start from a text model: the linear path, and two short paths to VQA's answers."""

from collections.abc import Collection
from typing import Self

import torch
from torch import nn
from torch.nn import functional
from transformers.utils import logging

from .additions import Addition, Pair, Part, log_odds
from .configuration_uniter import MATCHING_TASKS, UniterConfig
from .modeling_uniter import (
    UniterEncoder,
    UniterImageEmbeddings,
    UniterPooler,
    UniterTextEmbeddings,
    direction,
    two_layer_head,
)
from .packing import WHOLE_AREA, Embedded, PhotoInputs, TextInputs

logger = logging.get_logger(__name__)

DROPOUT = 0.3
# The rest are part of the checkpoint format.
BANK_TEXTS, BANK_PHOTOS = 8192, 4096
HUB_TEMPERATURE, HUB_WEIGHT = 0.05, 0.75
MATCHER_SHARE = 0.75  # of the logits; the encoder's head has the rest
MATCHER_SIZE = 1024
LEADING_WORDS = 2  # they give the kind of question
INPUT_BLOCKS = LEADING_WORDS + 3
MEANING_WEIGHT, PHOTO_WEIGHT = 2.0, 10.0


class VqaShortcut(Addition):
    name = entry = "shortcut"
    tasks = ("vqa",)
    is_frozen = False

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        size = 2 * config.hidden_size
        self.standardiser = Standardiser(size)
        self.dropout = nn.Dropout(DROPOUT if config.hidden_dropout_prob else 0.0)
        self.answers = two_layer_head(config, size, size, config.num_labels)

    def forward(self, means: torch.Tensor) -> torch.Tensor:
        return self.answers(self.dropout(self.standardiser(means)))

    def amend(self, logits: torch.Tensor, pair: Pair, model: nn.Module) -> torch.Tensor:
        return logits + self(modality_means(pair.words, pair.regions))


def modality_means(words: Embedded | None, regions: Embedded | None) -> torch.Tensor:
    """B,2H: the mean word, then the mean region. An absent modality gives zeros."""
    means = [None if part is None else part.mean() for part in (words, regions)]
    absent = torch.zeros_like(next(mean for mean in means if mean is not None))
    return torch.cat([absent if mean is None else mean for mean in means], dim=1)


class Standardiser(Part):
    """Means of embeddings differ little between examples, and are learnt from slowly until that is undone."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.bias = nn.Parameter(torch.zeros(size))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return values * self.weight + self.bias

    @torch.no_grad()
    def fit(self, centre: torch.Tensor, scale: torch.Tensor) -> None:
        self.weight.copy_(scale)
        self.bias.copy_(-centre * scale)


class ScoreWeights(Addition):
    """Its entry is all that it has: the weights of the encoder's cosine and the joint score, beside the path's."""

    name = entry = "score_weights"
    tasks = MATCHING_TASKS


class PathPart(Addition):
    entry = "linear_path"
    tasks = MATCHING_TASKS

    @classmethod
    def suits(cls, config: UniterConfig, tasks: Collection[str]) -> bool:
        """In a VQA model, it serves the answer matcher alone."""
        has_matcher = config.entries.get("matcher") == {"answers": config.labels_checksum}
        return super().suits(config, tasks) or (cls.entry in config.entries and "vqa" in tasks and has_matcher)


class SentenceEncoder(PathPart):
    """A copy of the encoder from before training, whose joint objectives make it a worse sentence model."""

    name = "sentences"

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.embeddings, self.encoder = UniterTextEmbeddings(config), UniterEncoder(config)
        self.img_embeddings, self.pooler = UniterImageEmbeddings(config, 1), UniterPooler(config)  # stored, never run
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """It has no dropout in either mode."""
        return super().train(False)

    def forward(self, text: TextInputs) -> tuple[torch.Tensor, Embedded]:
        """The last states, B,T,H, and the words as they entered."""
        words = self.embeddings(text)
        return self.encoder.states_of(words), words

    def vectors(self, text: TextInputs) -> torch.Tensor:
        return direction(self(text)[0])

    @staticmethod
    def resized(table: torch.Tensor, rows: int) -> torch.Tensor:
        """A word that it never learnt is the mean of the others, so an adapter need not store it."""
        return torch.cat([table[:rows], table.mean(0).expand(max(rows - len(table), 0), -1)])

    @torch.no_grad()
    def resize_words(self, table: nn.Embedding) -> None:
        rows = self.resized(self.embeddings.word_embeddings.weight, len(table.weight))
        self.embeddings.word_embeddings = nn.Embedding.from_pretrained(rows, padding_idx=table.padding_idx)


class LinearPath(PathPart):
    """The banks hold vectors of training texts and photos, followed by zeros.

    A vector close to much of the other modality's bank is a hub, which would top many queries, so its scores are
    lowered.
    """

    name = "linear_path"

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.feature_size, self.classes = config.region_feature_size, config.entries["linear_path"]["classes"]
        size, pooled = config.hidden_size, 2 * self.feature_size + 3 * self.classes
        self.text_map, self.photo_map = nn.Linear(size, size), nn.Linear(pooled, size)
        self.photo_centre = nn.Parameter(torch.zeros(pooled))
        self.text_bank = nn.Parameter(torch.zeros(BANK_TEXTS, size))
        self.photo_bank = nn.Parameter(torch.zeros(BANK_PHOTOS, size))

    def pool(self, photo: PhotoInputs, class_probs: torch.Tensor | None = None) -> torch.Tensor:
        """B,2D+3C: the whole photo, the mean of its parts by size, and each class's presence, count and area.

        The last three are NaN for a photo without probabilities, for which all zeros stand too.
        """
        assert photo.region_features is not None and photo.region_positions is not None
        real = photo.real()
        features = photo.region_features.float() * real[..., None]
        area = photo.region_positions[..., 6].float().clamp(min=0)
        has_whole = area[:, :1] >= WHOLE_AREA
        whole = torch.where(has_whole, features[:, 0], features.sum(1) / real.sum(1, keepdim=True))
        is_part = torch.cat([~has_whole, real[:, 1:]], 1)
        weights = functional.normalize(area.sqrt() * is_part, p=1)
        pooled = torch.cat([whole, (features * weights[..., None]).sum(1)], 1)
        if class_probs is None or class_probs.shape[2] != self.classes:
            return functional.pad(pooled, (0, 3 * self.classes), value=torch.nan)
        probs = class_probs.float() * is_part[..., None]
        classes = [probs.amax(1).sqrt(), probs.sum(1).log1p(), (probs * area[..., None]).sum(1).sqrt()]
        return torch.cat([pooled, torch.cat(classes, 1).masked_fill(probs.sum((1, 2))[:, None] == 0, torch.nan)], 1)

    def map_texts(self, sentences: torch.Tensor) -> torch.Tensor:
        return functional.normalize(self.text_map(sentences.to(self.text_bank.dtype)))

    def map_photos(self, pooled: torch.Tensor) -> torch.Tensor:
        """A photo without class probabilities gets the average photo's."""
        centre = self.photo_centre
        return functional.normalize(self.photo_map(torch.where(pooled.isnan(), centre, pooled.to(centre.dtype))))

    # The dot product of these two is the cosine less both hub penalties.
    def text_vectors(self, sentences: torch.Tensor) -> torch.Tensor:
        vectors = self.map_texts(sentences)
        penalty = _hub_penalty(vectors, self.photo_bank)
        return torch.cat([vectors, torch.ones_like(penalty), -penalty], 1)

    def photo_vectors(self, pooled: torch.Tensor) -> torch.Tensor:
        vectors = self.map_photos(pooled)
        penalty = _hub_penalty(vectors, self.text_bank)
        return torch.cat([vectors, -penalty, torch.ones_like(penalty)], 1)


def _hub_penalty(vectors: torch.Tensor, bank: torch.Tensor) -> torch.Tensor:
    return HUB_WEIGHT * HUB_TEMPERATURE * (vectors @ bank.T / HUB_TEMPERATURE).logsumexp(1, keepdim=True)


def question_features(model: nn.Module, text: TextInputs, photo: PhotoInputs) -> torch.Tensor:
    """B,5H: the sentence vector, the first words' states, the bag of words, and the photo's vector."""
    (states, words), path = SentenceEncoder.on(model)(text), LinearPath.on(model)
    photos = path.map_photos(path.pool(photo))
    leading = functional.pad(states, (0, 0, 0, LEADING_WORDS))[:, 1 : 1 + LEADING_WORDS].flatten(1)
    return torch.cat([functional.normalize(states.sum(1)), leading, functional.normalize(words.mean()), photos], 1)


class AnswerMatcher(Addition):
    """It matches an answer's words against the question and the photo. Only stored checkpoints have one."""

    name = entry = "matcher"
    tasks = ("vqa",)
    rests_in_training = False  # its fitter sets this for the length of a run

    @classmethod
    def suits(cls, config: UniterConfig, tasks: Collection[str]) -> bool:
        if (is_stated := super().suits(config, tasks)) and not LinearPath.suits(config, tasks):
            logger.warning_once("Leaving the answer matcher behind: it was fitted to other answers.")
            return False
        return is_stated

    def stored_entry(self, config: UniterConfig) -> object:
        """Its answers may have been renamed since it was mounted."""
        return {"answers": config.labels_checksum}

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        size = config.hidden_size
        self.standardiser = Standardiser(INPUT_BLOCKS * size)
        self.hidden = nn.Linear(INPUT_BLOCKS * size, MATCHER_SIZE)
        self.answers = nn.Linear(MATCHER_SIZE, config.num_labels)
        self.meaning = nn.Linear(MATCHER_SIZE, size)
        self.gates = nn.Linear(MATCHER_SIZE, 2)
        # Each answer as a sentence vector, and in the linear path's space.
        self.answer_meanings = nn.Linear(size, config.num_labels, bias=False)
        self.answer_looks = nn.Linear(size, config.num_labels, bias=False)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Logits for a softmax over the answers."""
        size, standard = self.meaning.out_features, self.standardiser(features)
        hidden = functional.gelu(self.hidden(standard))
        photo_gate, question_gate = (1 + self.gates(hidden)).split(1, dim=1)
        meaning = MEANING_WEIGHT * self.meaning(hidden) + question_gate * functional.normalize(standard[:, :size])
        look = PHOTO_WEIGHT * photo_gate * features[:, -size:]
        return self.answers(hidden) + self.answer_meanings(meaning) + self.answer_looks(look)

    def amend(self, logits: torch.Tensor, pair: Pair, model: nn.Module) -> torch.Tensor:
        if pair.words is None or pair.regions is None or (self.training and self.rests_in_training):
            return logits
        odds = log_odds(self(question_features(model, pair.text, pair.photo)).float())
        return logits.lerp(odds.to(logits.dtype), MATCHER_SHARE)
