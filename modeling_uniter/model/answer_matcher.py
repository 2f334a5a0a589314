"""Answering from the linear path: an answer's words are matched against the question and the photo.

The encoder's head learns each answer on its own. This one shares what captions taught, so it needs far fewer questions.
"""

from collections.abc import Collection

import torch
from torch import nn
from torch.nn import functional

from .addition import Addition, Pair
from .configuration_uniter import UniterConfig
from .inputs import PhotoInputs, TextInputs
from .layers import Standardiser
from .linear_path import LinearPath, SentenceEncoder
from .losses import log_odds

SHARE = 0.75  # of the logits; the encoder's head has the rest
HIDDEN_SIZE = 1024
LEADING_WORDS = 2  # they give the kind of question
INPUT_BLOCKS = LEADING_WORDS + 3
MEANING_WEIGHT, PHOTO_WEIGHT = 2.0, 10.0


def question_features(model: nn.Module, text: TextInputs, photo: PhotoInputs) -> torch.Tensor:
    """B,5H: the sentence vector, the first words' states, the bag of words, and the photo's vector."""
    (states, words), path = SentenceEncoder.on(model)(text), LinearPath.on(model)
    photos = path.map_photos(path.pool(photo))
    leading = functional.pad(states, (0, 0, 0, LEADING_WORDS))[:, 1 : 1 + LEADING_WORDS].flatten(1)
    return torch.cat([functional.normalize(states.sum(1)), leading, functional.normalize(words.mean()), photos], 1)


class AnswerMatcher(Addition):
    name = entry = "matcher"
    tasks = ("vqa",)
    rests_in_training = False  # its fitter sets this for the length of a run

    @classmethod
    def suits(cls, config: UniterConfig, tasks: Collection[str]) -> bool:
        return super().suits(config, tasks) and LinearPath.suits(config, tasks)

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        size = config.hidden_size
        self.standardiser = Standardiser(INPUT_BLOCKS * size)
        self.hidden = nn.Linear(INPUT_BLOCKS * size, HIDDEN_SIZE)
        self.answers = nn.Linear(HIDDEN_SIZE, config.num_labels)
        self.meaning = nn.Linear(HIDDEN_SIZE, size)
        self.gates = nn.Linear(HIDDEN_SIZE, 2)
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
        return logits.lerp(odds.to(logits.dtype), SHARE)
