"""Matching: rule-made statements teach place and number, and captions teach how little to change SigLIP's score."""

import re
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch.nn import functional

from modeling_uniter import Regions
from modeling_uniter.model.aligned_scores import COSINE_SCALE, REGION_SHARE, MatchScore
from modeling_uniter.model.inputs import PhotoInputs, TextInputs
from modeling_uniter.sentences.layout import PERSON
from modeling_uniter.sentences.statements import Statements

from .corpus import Row, View
from .edits import EDIT_SHARES, Edit
from .hubness import fit_hubness
from .lesson import Inputs, Lesson
from .lexicon import COUNT_WORDS, NOUNS, WORDS

Contrast = tuple[Row, Row, float]  # the true pair, the false one, and the log-odds that other rivals add to the latter

KINDS = {"place": 12, "number": 10, "size": 0.7, "colour": 0.5, "presence": 0.7, "absence": 2}
STATEMENTS, EDITS, CAPTIONS = 16, 6, 8  # contrasts in a batch
NEUTRAL, NEUTRALITY = 8, 1.5
WHOLE_WORDS = (2000, 29600)  # of MiniLM's vocabulary
MISSED = 0.25  # of statements of place, one of whose things is taken from the regions, as if the detector had missed it
PLACE_OR_NUMBER = re.compile(rf"\b(left|right|above|below|top|bottom|{'|'.join(COUNT_WORDS)})\b")
STATEMENT_NOISE = 0.2
TRUE_GAIN = 1.5  # a true statement gains less than a false one loses, so that it does not outrank a fuller caption
SMOOTHING, RESTRAINT = 0.02, 0.4


class Matching(Lesson):
    learning_rate = 4e-4

    def prepare(self) -> None:
        score, corpus = MatchScore.on(self.model), self.corpus
        fit_hubness(score.text_hubness, corpus.caption_vectors, corpus.looks)
        fit_hubness(score.photo_hubness, corpus.looks, corpus.caption_vectors)

    def finish(self) -> None:
        """Pre-training goes on from ITM's logit for a match."""
        for part in ("weight", "bias"):
            self.model.get_parameter(f"itm_output.{part}")[1:] = self.model.get_parameter(f"rank_output.{part}")

    def batch(self) -> Inputs:
        edits = self.rng.choices(list(EDIT_SHARES), list(EDIT_SHARES.values()), k=EDITS)
        makers = [self.statement] * STATEMENTS + [partial(self.edited_caption, edit) for edit in edits]
        makers += [self.caption] * CAPTIONS
        true, false, odds = zip(*(next(filter(None, iter(make, ()))) for make in makers), strict=True)
        neutral = [self.neutral() for _ in range(NEUTRAL)]
        return self.inputs([*true, *false, *neutral]) | {"target_odds": torch.tensor(odds)}

    def loss(self, inputs: Inputs, targets: Inputs) -> torch.Tensor:
        total = self.model(**inputs).logits[:, 0].float()
        added = total - MatchScore.on(self.model)(TextInputs.of(inputs), PhotoInputs.of(inputs))[:, 0]
        (true, false), neutral, added = total[:-NEUTRAL].view(2, -1), added[-NEUTRAL:], added[:-NEUTRAL].view(2, -1)
        ranking = functional.softplus(false - true + targets["target_odds"]).mean()
        truth = torch.tensor([[1 - SMOOTHING], [SMOOTHING]]).expand(2, STATEMENTS)
        verdicts = functional.binary_cross_entropy_with_logits(added[:, :STATEMENTS] + TRUE_GAIN, truth)
        restrained = added[0, STATEMENTS:].square().mean() + added[1, -CAPTIONS:].square().mean()
        return (
            ranking
            + verdicts
            + RESTRAINT * restrained
            + NEUTRALITY * functional.huber_loss(neutral, 0 * neutral, delta=0.3)
        )

    def neutral(self) -> Row:
        """A text that only SigLIP can judge: in another language, a pile of words, or of things without a class."""
        corpus, pick = self.corpus, self.rng.choice
        row = pick(corpus.captions)
        if corpus.chance(0.3):
            kept = 0.2 * corpus.chance(0.5)  # languages share some words
            text = " ".join(word if corpus.chance(kept) else self.scrambled(word) for word in row.text.split()[:8])
        elif corpus.chance(0.5):
            words = [self.tokenizer.decode([self.rng.randrange(*WHOLE_WORDS)]).strip("#") for _ in range(3)]
            words += [
                pick(corpus.lexicon.synonyms[PERSON]).split("/")[-1] + pick(["", "s", "'s"]),
                pick(NOUNS["colours"]),
            ]
            words += [pick(WORDS["qualities"]), pick(WORDS["garments"])]
            text = " ".join(words[place] for place in (0, 3, 1, 4, 5, 2, 6) if corpus.chance(0.75))
        else:
            text = " ".join(row.text.lower().split()[self.rng.randrange(6) :][:8])
            text = corpus.lexicon.pattern.sub(lambda _: pick(NOUNS["scenes"] + WORDS["garments"]), text)
        if PLACE_OR_NUMBER.search(text):
            return self.neutral()
        regions = row.regions if corpus.chance(0.5) else pick(corpus.captions).regions
        looks = functional.normalize(regions.features[0].float(), dim=0)
        vector = functional.normalize(row.vector + self.rng.uniform(0, 0.06) * looks, dim=0)
        return Row(text, vector, corpus.jittered(regions.first(self.rng.randint(1, 2 * len(regions)))))

    def statement(self) -> Contrast | None:
        corpus = self.corpus
        (kind,) = self.rng.choices(list(KINDS), list(KINDS.values()))
        is_annotated = kind != "colour" and corpus.chance(0.55)
        layouts = corpus.annotated if is_annotated else corpus.detected
        while True:
            photo = self.rng.choice(corpus.sample.photos)
            if photo in layouts:
                view = corpus.view(layouts, photo, renaming=(0.2 if is_annotated else 0.6) * (kind != "colour"))
                if texts := Statements(view.layout, corpus.wording).attempt(kind):
                    break
        if kind == "place" and corpus.chance(MISSED):
            view = self.with_a_miss(view, texts[0])
        shared = corpus.noise(STATEMENT_NOISE)
        true, false = (corpus.row(text, view, shared + corpus.noise(STATEMENT_NOISE)) for text in texts)
        if view.names and kind in ("place", "number") and corpus.chance(0.1):  # a photo without those things
            false = false._replace(text=true.text, regions=corpus.regions[photo])
            if not {name for one in corpus.lexicon.mentions(true.text) for name in one.classes} & view.names.keys():
                return None
        return true, false, 0.0

    def with_a_miss(self, view: View, text: str) -> View:
        """The smaller of two things goes."""
        named = {name for mention in self.corpus.lexicon.mentions(text) for name in mention.classes}
        things = [thing for thing in view.layout.things if thing.name in named]
        if len({thing.name for thing in things}) < 2:
            return view
        regions, missed = view.regions, self.corpus.names.index(min(things, key=lambda thing: thing.area).name)
        assert regions.class_probs is not None
        kept = regions.class_probs[:, missed] < 0.1
        parts = {name: getattr(regions, name)[kept] for name in ("features", "boxes", "class_probs")}
        return replace(view, regions=Regions(**parts, size=regions.size))

    @cached_property
    def rivals(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Captions × photos by SigLIP, with each caption's own photo taken out, and that photo's place."""
        corpus = self.corpus
        places = {id(regions): place for place, regions in enumerate(corpus.regions.values())}
        own = torch.tensor([places[id(row.regions)] for row in corpus.captions])[:, None]
        score, texts = MatchScore.on(self.model), corpus.caption_vectors
        parts = [(texts @ functional.normalize(one.features.float()).T).amax(1) for one in corpus.regions.values()]
        hubness = score.text_hubness(texts) + score.photo_hubness(corpus.looks).T
        scores = COSINE_SCALE * ((texts @ corpus.looks.T).lerp(torch.stack(parts, 1), REGION_SHARE) - hubness)
        return scores.scatter(1, own, -torch.inf), own[:, 0]

    def caption(self) -> Contrast:
        """A rival is drawn by SigLIP's own odds, and stands for all. Merely hard ones would teach distrust of it."""
        corpus, (scores, own) = self.corpus, self.rivals
        index = self.rng.randrange(len(own))
        true, swaps_photo = corpus.captions[index], corpus.chance(0.5)
        others = scores[index] if swaps_photo else scores[:, own[index]]
        drawn = int(others.softmax(0).multinomial(1, generator=corpus.generator))
        if swaps_photo:
            false = true._replace(regions=corpus.regions[corpus.sample.photos[drawn]])
        else:
            false = corpus.captions[drawn]._replace(regions=true.regions)
        true, false = (row._replace(regions=corpus.jittered(row.regions)) for row in (true, false))
        return true, false, float(others.logsumexp(0) - others[drawn])

    def scrambled(self, text: str) -> str:
        shift = sum(map(ord, text)) % 5 + 1
        vowels, consonants = "aeiouy", "bcdfghklmnprstvz"
        turned = vowels[shift:] + vowels[:shift] + consonants[shift:] + consonants[:shift]
        return text.lower().translate(str.maketrans(vowels + consonants, turned))

    def edited_caption(self, edit: Edit) -> Contrast | None:
        """Any caption of a photo, with one word made wrong. Both sides take the vector of one of its captions."""
        corpus = self.corpus
        row = corpus.captions[index := self.rng.randrange(len(corpus.captions))]
        photo = corpus.sample.photos[self.rivals[1][index]]
        text = self.rng.choice(corpus.sample.captions[photo]).lower()
        mentions = list(corpus.lexicon.mentions(text))
        texts = edit(corpus, text, self.rng.choice(mentions), photo) if mentions else None
        if texts is None:
            return None
        regions = corpus.jittered(row.regions)
        true, false = (
            Row(text, functional.normalize(row.vector + corpus.noise(0.1), dim=0), regions) for text in texts
        )
        return true, false, 0.0
