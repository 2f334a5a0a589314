"""VQA: people's questions, and rule-made ones on what boxes can answer."""

import re
from collections import Counter
from functools import cached_property

import torch
from torch.nn import functional

from modeling_uniter.model.aligned_scores import AnswerScore, AnswerVectors
from modeling_uniter.sentences.questions import Questions
from modeling_uniter.sentences.statements import MOST_COUNTED
from modeling_uniter.tasks.twins import changed_regions

from .corpus import Corpus, Row
from .lesson import Inputs, Lesson
from .lexicon import NOUNS

KINDS = {"place": 5, "number": 6, "size": 0.5, "colour": 1, "presence": 1.5, "absence": 1.3}
ASKED, RULE_MADE = 32, 16
CALIBRATION = 0.1  # the weight of the sigmoids' loss. A softmax learns faster, but the head is read through them


def answer_list(corpus: Corpus) -> list[str]:
    counts = Counter(answer for question in corpus.sample.questions for answer in _agreed(question.answers))
    made = [*filter(None, corpus.names), *NOUNS["colours"], *NOUNS["scenes"], *map(str, range(MOST_COUNTED + 1))]
    return list(dict.fromkeys([*dict(counts.most_common()), *made, "left", "right"]))


def _agreed(answers: list[str]) -> list[str]:
    return [answer for answer in answers if answers.count(answer) > len(answers) / 5]


class Answering(Lesson):
    learning_rate = 1.5e-4
    look_dropout = 0.5

    @cached_property
    def asked(self) -> list[tuple[Row, list[str]]]:
        corpus = self.corpus
        questions = [question for question in corpus.sample.questions if _agreed(question.answers)]
        vectors = corpus.text_vectors([question.text for question in questions])
        return [
            (Row(question.text, vector, corpus.regions[question.photo]), _agreed(question.answers))
            for question, vector in zip(questions, vectors, strict=True)
        ]

    def prepare(self) -> None:
        """Each answer starts from its words' vector and its frequency."""
        model, score = self.model, AnswerScore.on(self.model)
        AnswerVectors.on(model).vectors.copy_(self.corpus.text_vectors(model.config.labels))
        regions = torch.cat([regions.features for regions in self.corpus.regions.values()]).float()
        parts, questions = functional.normalize(regions).mean(0), torch.stack([row.vector for row, _ in self.asked])
        score.centres.copy_(torch.stack([self.corpus.looks.mean(0), parts, parts, questions.mean(0)]))
        score.gates.bias.copy_(torch.tensor([0.0, 0, 0, -1]))
        shares = torch.stack([self.scores(answers) for _, answers in self.asked]).sum(0).add(0.5) / len(self.asked)
        model.get_parameter("vqa_output.3.bias").copy_(shares.log())
        model.get_parameter("vqa_output.3.weight").zero_()
        self.order: list[int] = []

    def scores(self, answers: list[str]) -> torch.Tensor:
        places = torch.tensor([self.model.config.label2id[answer] for answer in answers])
        return places.bincount(minlength=self.model.config.num_labels) / len(answers)

    def batch(self) -> Inputs:
        rows, answers = zip(*(make() for make in [self.question] * ASKED + [self.rule_made] * RULE_MADE), strict=True)
        return self.inputs(rows) | {"target_scores": torch.stack(list(map(self.scores, answers)))}

    def loss(self, inputs: Inputs, targets: Inputs) -> torch.Tensor:
        logits, scores = self.model(**inputs).logits.float(), targets["target_scores"]
        sigmoids = functional.binary_cross_entropy_with_logits(logits, scores, reduction="sum") / len(logits)
        return functional.cross_entropy(logits, scores) + CALIBRATION * sigmoids

    def question(self) -> tuple[Row, list[str]]:
        self.order = self.order or self.rng.sample(range(len(self.asked)), len(self.asked))
        row, answers = self.asked[self.order.pop()]
        is_mirrored = self.corpus.chance(0.5) and not re.search("left|right", " ".join([row.text, *answers]))
        return row._replace(regions=self.corpus.jittered(changed_regions(row.regions, is_mirrored, {}))), answers

    def rule_made(self) -> tuple[Row, list[str]]:
        corpus = self.corpus
        (kind,) = self.rng.choices(list(KINDS), list(KINDS.values()))
        layouts = corpus.annotated if kind in ("number", "absence") and corpus.chance(0.5) else corpus.detected
        while True:
            if (photo := self.rng.choice(corpus.sample.photos)) in layouts:
                view = corpus.view(layouts, photo, renaming=0.4 * (kind in ("number", "presence", "absence")))
                if found := Questions(view.layout, corpus.wording).attempt(kind):
                    return corpus.row(found[0], view, corpus.noise(0.4)), [found[1]]
