"""Matching: rule-made statements teach place and number, and captions teach how little to change SigLIP's score."""

from functools import cached_property, partial

import torch
from torch.nn import functional

from modeling_uniter.model.aligned_scores import COSINE_SCALE, HUB_SHARE, REGION_SHARE, MatchScore
from modeling_uniter.model.inputs import PhotoInputs, TextInputs
from modeling_uniter.sentences.statements import Statements

from .corpus import Row
from .edits import EDIT_SHARES, Edit
from .hubness import fit_hubness
from .lesson import Inputs, Lesson

Contrast = tuple[Row, Row, float]  # the true pair, the false one, and the log-odds that other rivals add to the latter

KINDS = {"place": 10, "number": 9, "size": 0.7, "colour": 0.5, "presence": 0.7, "absence": 2}
STATEMENTS, EDITS, CAPTIONS = 22, 6, 4  # contrasts in a batch
STATEMENT_NOISE = 0.2
TRUE_GAIN = 1.5  # a true statement gains less than a false one loses, so that it does not outrank a fuller caption
SMOOTHING, RESTRAINT = 0.02, 0.03


class Matching(Lesson):
    learning_rate = 4e-4

    def prepare(self) -> None:
        score, corpus = MatchScore.on(self.model), self.corpus
        fit_hubness(score.text_hubness, corpus.caption_vectors, corpus.looks)
        fit_hubness(score.photo_hubness, corpus.looks, corpus.caption_vectors)

    def batch(self) -> Inputs:
        edits = self.rng.choices(list(EDIT_SHARES), list(EDIT_SHARES.values()), k=EDITS)
        makers = [self.statement] * STATEMENTS + [partial(self.edited_caption, edit) for edit in edits]
        makers += [self.caption] * CAPTIONS
        contrasts = [next(filter(None, iter(make, ()))) for make in makers]
        true, false, odds = zip(*contrasts, strict=True)
        return self.inputs(true + false) | {"target_odds": torch.tensor(odds)}

    def loss(self, inputs: Inputs, targets: Inputs) -> torch.Tensor:
        total = self.model(**inputs).logits[:, 0].float()
        added = (total - MatchScore.on(self.model)(TextInputs.of(inputs), PhotoInputs.of(inputs))[:, 0]).view(2, -1)
        true, false = total.view(2, -1)
        ranking = functional.softplus(false - true + targets["target_odds"]).mean()
        truth = torch.tensor([[1 - SMOOTHING], [SMOOTHING]]).expand(2, STATEMENTS)
        verdicts = functional.binary_cross_entropy_with_logits(added[:, :STATEMENTS] + TRUE_GAIN, truth)
        return (
            ranking
            + verdicts
            + RESTRAINT * (added[0, STATEMENTS:].square().mean() + added[1, -CAPTIONS:].square().mean())
        )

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
        shared = corpus.noise(STATEMENT_NOISE)
        true, false = (corpus.row(text, view, shared + corpus.noise(STATEMENT_NOISE)) for text in texts)
        if view.names and kind in ("place", "number") and corpus.chance(0.1):  # a photo without those things
            false = false._replace(text=true.text, regions=corpus.regions[photo])
            if not {name for one in corpus.lexicon.mentions(true.text) for name in one.classes} & view.names.keys():
                return None
        return true, false, 0.0

    @cached_property
    def rivals(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Captions × photos by SigLIP, with each caption's own photo taken out, and that photo's place."""
        corpus = self.corpus
        places = {id(regions): place for place, regions in enumerate(corpus.regions.values())}
        own = torch.tensor([places[id(row.regions)] for row in corpus.captions])[:, None]
        score, texts = MatchScore.on(self.model), corpus.caption_vectors
        parts = [(texts @ functional.normalize(one.features.float()).T).amax(1) for one in corpus.regions.values()]
        hubness = score.text_hubness(texts) + score.photo_hubness(corpus.looks).T
        scores = COSINE_SCALE * (
            (texts @ corpus.looks.T).lerp(torch.stack(parts, 1), REGION_SHARE) - HUB_SHARE * hubness
        )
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
        if corpus.chance(0.15):  # as a language that only SigLIP reads
            true, false = (row._replace(text=self.scrambled(row.text)) for row in (true, false))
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
