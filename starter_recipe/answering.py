"""VQA: people's questions, and rule-made ones on what boxes can answer."""

import re
from collections import Counter

import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GroupKFold
from torch.nn import functional

from modeling_uniter.fitting.minimising import minimise
from modeling_uniter.model.aligned_scores import AnswerScore, AnswerVectors
from modeling_uniter.model.inputs import PhotoInputs, TextInputs
from modeling_uniter.model.losses import log_odds, sigmoid_loss
from modeling_uniter.processing.precision import has_fast_bfloat16, products_in
from modeling_uniter.sentences.questions import Questions
from modeling_uniter.sentences.statements import MOST_COUNTED
from modeling_uniter.tasks.twins import changed_regions

from .corpus import Corpus, Row
from .lesson import Inputs, Lesson
from .lexicon import NOUNS

KINDS = {"place": 5, "number": 12, "size": 0.5, "presence": 1.6, "absence": 1.3}
ASKED, RULE_MADE = 13, 35
SHARES_KEPT = {"1": 0.25, "2": 0.35, "3": 0.7}  # of rule-made counts; larger ones are rare, and would not be learnt
KEPT_DIFFERENCE = 0.4
FOLDS, SCORE_EPOCHS, SCORE_BATCH, SCORE_DROPOUT = 5, 8, 128, 0.3


def answer_list(corpus: Corpus) -> list[str]:
    counts = Counter(answer for question in corpus.sample.questions for answer in _agreed(question.answers))
    made = [*filter(None, corpus.names), *NOUNS["colours"], *NOUNS["scenes"], *map(str, range(MOST_COUNTED + 1))]
    return list(dict.fromkeys([*dict(counts.most_common()), *made, "left", "right"]))


def _agreed(answers: list[str]) -> list[str]:
    return [answer for answer in answers if answers.count(answer) > len(answers) / 5]


class Answering(Lesson):
    """The Transformer learns what `AnswerScore` gets wrong on questions that it has not seen."""

    learning_rate = 3e-4
    look_dropout = 0.9

    def prepare(self) -> None:
        corpus, model = self.corpus, self.model
        self.questions = [question for question in corpus.sample.questions if _agreed(question.answers)]
        vectors = corpus.text_vectors([question.text for question in self.questions])
        self.rows = [
            Row(one.text, vector, corpus.regions[one.photo])
            for one, vector in zip(self.questions, vectors, strict=True)
        ]
        self.truth = torch.stack([self.scores(_agreed(question.answers)) for question in self.questions])
        batches = (self.inputs(self.rows[start : start + 256]) for start in range(0, len(self.rows), 256))
        self.looks = torch.cat([AnswerScore.looks(TextInputs.of(batch), PhotoInputs.of(batch)) for batch in batches])
        self.unseen_odds = torch.empty_like(self.truth)
        for kept, aside in GroupKFold(FOLDS).split(self.questions, groups=[one.photo for one in self.questions]):
            self.fit_score(torch.from_numpy(kept))
            self.unseen_odds[aside] = log_odds(AnswerScore.on(model)(self.looks[aside], AnswerVectors.on(model)))
        for weight in model.get_submodule("vqa_output.3").parameters():
            weight.zero_()
        self.wordings = TfidfVectorizer(ngram_range=(1, 2), use_idf=False)
        self.worded = self.wordings.fit_transform(question.text for question in self.questions)
        self.order: list[int] = []

    def finish(self) -> None:
        self.fit_score(torch.arange(len(self.rows)))

    def fit_score(self, rows: torch.Tensor) -> None:
        score, answers = AnswerScore.on(self.model), AnswerVectors.on(self.model)
        labels = self.model.config.labels
        answers.vectors.copy_(self.corpus.text_vectors(labels))
        score.centres.copy_(torch.cat([self.looks[rows].mean(0), answers.vectors.mean(0, keepdim=True)]))
        answers.priors.copy_(((self.truth[rows].sum(0) + 0.3) / len(rows)).log())
        for layer in (score.hidden, score.wanted):
            layer.reset_parameters()
        score.gates.weight.zero_()
        score.gates.bias.copy_(torch.tensor([0.5, 0.5, 0]))

        def loss() -> torch.Tensor:
            drawn = rows[torch.randint(len(rows), (SCORE_BATCH,))]
            with products_in("cpu", has_fast_bfloat16("cpu")):
                return functional.cross_entropy(
                    score(self.looks[drawn], answers, SCORE_DROPOUT).float(), self.truth[drawn]
                )

        weights = [weight for name, weight in score.named_parameters() if name != "centres"]
        minimise(loss, [(weights, 1.5e-3)], SCORE_EPOCHS * len(rows) // SCORE_BATCH, weight_decay=0.3)
        score.requires_grad_(False)
        # It is far too sure of yes against no, and of one number against another. Each kind is drawn together.
        for kind in (("yes", "no").__contains__, str.isdecimal):
            alike = [place for place, label in enumerate(labels) if kind(label)]
            centre = answers.priors[alike].softmax(0) @ answers.vectors[alike]
            answers.vectors[alike] = centre.lerp(answers.vectors[alike], KEPT_DIFFERENCE)

    def scores(self, answers: list[str]) -> torch.Tensor:
        places = torch.tensor([self.model.config.label2id[answer] for answer in answers])
        return places.bincount(minlength=self.model.config.num_labels) / len(answers)

    def batch(self) -> Inputs:
        """A rule-made question starts from the odds of the most similar question, about another photo."""
        asked, places = zip(*(self.question() for _ in range(ASKED)), strict=True)
        made, answers = zip(*(self.rule_made() for _ in range(RULE_MADE)), strict=True)
        similar = (self.wordings.transform(row.text for row in made) @ self.worded.T).toarray()
        truth = torch.cat([self.truth[list(places)], torch.stack([self.scores([answer]) for answer in answers])])
        odds = self.unseen_odds[[*places, *similar.argmax(1).tolist()]]
        return self.inputs(asked + made) | {"target_scores": truth, "target_odds": odds}

    def loss(self, inputs: Inputs, targets: Inputs) -> torch.Tensor:
        logits = self.model.vqa_output(self.model.uniter(**inputs, wanted_states=False).pooler_output)
        return sigmoid_loss(logits.float() + targets["target_odds"], targets["target_scores"], self.model.config)

    def question(self) -> tuple[Row, int]:
        self.order = self.order or self.rng.sample(range(len(self.rows)), len(self.rows))
        row, answers = self.rows[place := self.order.pop()], self.questions[place].answers
        is_mirrored = self.corpus.chance(0.5) and not re.search("left|right", " ".join([row.text, *answers]))
        return row._replace(regions=self.corpus.jittered(changed_regions(row.regions, is_mirrored, {}))), place

    def rule_made(self) -> tuple[Row, str]:
        corpus = self.corpus
        (kind,) = self.rng.choices(list(KINDS), list(KINDS.values()))
        layouts = corpus.annotated if kind in ("number", "absence") and corpus.chance(0.15) else corpus.detected
        while True:
            if (photo := self.rng.choice(corpus.sample.photos)) in layouts:
                view = corpus.view(layouts, photo, renaming=0.5)
                found = Questions(view.layout, corpus.wording).attempt(kind)
                if found and found[1] not in NOUNS["scenes"] and corpus.chance(SHARES_KEPT.get(found[1], 1)):
                    return corpus.row(found[0], view, corpus.noise(0.4)), found[1]
