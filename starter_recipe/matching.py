"""Matching: rule-made statements teach place and number, and captions teach how little to change SigLIP's score."""

import re
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch.nn import functional

from modeling_uniter.model.aligned_scores import COSINE_SCALE, EVEN_COSINE, MatchScore
from modeling_uniter.model.binding import whole_photo
from modeling_uniter.model.inputs import PhotoInputs
from modeling_uniter.sentences.statements import Statements
from modeling_uniter.sentences.wording import NUMBERS

from .corpus import Row
from .lesson import Inputs, Lesson
from .lexicon import COUNT_WORDS, WORDS, Mention

Contrast = tuple[Row, Row, float]  # the true pair, the false one, and the log-odds that other rivals add to the latter

KINDS = {"place": 10, "number": 9, "size": 0.7, "colour": 0.5, "presence": 0.7, "absence": 2}
STATEMENTS, EDITS, CAPTIONS = 20, 6, 6  # contrasts in a batch
STATEMENT_NOISE = 0.2
TRUE_GAIN = 1.5  # a true statement gains less than a false one loses, so that it does not outrank a fuller caption
SMOOTHING, RESTRAINT = 0.02, 0.02
TEXT_HUBS, PHOTO_HUBS = 0.5, 0.5


class Matching(Lesson):
    def prepare(self) -> None:
        """To first order, a text is a hub by its cosine with the mean photo, and a photo by that with the mean text."""
        score, corpus = MatchScore.on(self.model), self.corpus
        photos, texts = corpus.looks.mean(0), corpus.caption_vectors.mean(0)
        for layer, mean, share in ((score.text_hubness, photos, TEXT_HUBS), (score.photo_hubness, texts, PHOTO_HUBS)):
            layer.weight.copy_(share * mean)
            layer.bias.copy_(-share * photos @ texts)

    def batch(self) -> Inputs:
        edits = self.rng.choices([self.other_number, self.other_preposition, self.other_class], [4, 2, 1], k=EDITS)
        makers = [self.statement] * STATEMENTS + [partial(self.edited_caption, edit) for edit in edits]
        makers += [self.caption] * CAPTIONS
        contrasts = [next(filter(None, iter(make, ()))) for make in makers]
        true, false, odds = zip(*contrasts, strict=True)
        return self.inputs(true + false) | {"target_odds": torch.tensor(odds)}

    def own_score(self, texts: torch.Tensor, photos: torch.Tensor) -> torch.Tensor:
        """Texts × photos: what `MatchScore` adds to the Transformer's logit."""
        score = MatchScore.on(self.model)
        with torch.autocast("cpu", enabled=False):
            return COSINE_SCALE * (
                texts @ photos.T - score.text_hubness(texts) - score.photo_hubness(photos).T - EVEN_COSINE
            )

    def loss(self, inputs: Inputs, targets: Inputs) -> torch.Tensor:
        total = self.model(**inputs).logits[:, 0].float()
        added = (total - self.own_score(inputs["text_features"], whole_photo(PhotoInputs.of(inputs))).diagonal()).view(
            2, -1
        )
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
        is_annotated = kind != "colour" and corpus.chance(0.6 if kind == "number" else 0.3)
        layouts = corpus.annotated if is_annotated else corpus.detected
        while True:
            photo = self.rng.choice(corpus.sample.photos)
            if photo in layouts:
                view = corpus.view(layouts, photo, renaming=0.5 * (kind != "colour"))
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
        scores = self.own_score(corpus.caption_vectors, corpus.looks)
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

    def edited_caption(self, edit: Callable[[str, Mention, str], tuple[str, str] | None]) -> Contrast | None:
        """Any caption of a photo, with one word made wrong. Both sides take the vector of one of its captions."""
        corpus = self.corpus
        row = corpus.captions[index := self.rng.randrange(len(corpus.captions))]
        photo = corpus.sample.photos[self.rivals[1][index]]
        text = self.rng.choice(corpus.sample.captions[photo]).lower()
        mentions = list(corpus.lexicon.mentions(text))
        texts = edit(text, self.rng.choice(mentions), photo) if mentions else None
        if texts is None:
            return None
        regions = corpus.jittered(row.regions)
        true, false = (
            Row(text, functional.normalize(row.vector + corpus.noise(0.1), dim=0), regions) for text in texts
        )
        return true, false, 0.0

    def other_preposition(self, text: str, mention: Mention, photo: str) -> tuple[str, str] | None:
        found = [word for word in re.finditer(r"\w+", text) if word[0] in WORDS["prepositions"]]
        if not found:
            return None
        word = self.rng.choice(found)
        other = self.rng.choice([one for one in WORDS["prepositions"] if one != word[0]])
        return text, text[: word.start()] + other + text[word.end() :]

    def other_class(self, text: str, mention: Mention, photo: str) -> tuple[str, str] | None:
        """The other is one that some caption names, so that its frequency tells nothing."""
        corpus = self.corpus
        other = next(corpus.lexicon.mentions(self.rng.choice(corpus.captions).text), None)
        if other is None or photo not in corpus.annotated or not {*other.classes} <= {*corpus.annotated[photo].absent}:
            return None
        is_one = text[mention.start : mention.end] == mention.noun.one
        return text, text[: mention.start] + other.noun.counted(1 if is_one else 2) + text[mention.end :]

    def other_number(self, text: str, mention: Mention, photo: str) -> tuple[str, str] | None:
        """Both sides are worded anew, so that only the photo tells which is true."""
        is_one = text[mention.start : mention.end] != mention.noun.many
        lead = re.search(
            rf"\b(a group of|a couple of|an?|some|{'|'.join(filter(COUNT_WORDS.get, COUNT_WORDS))}) ((?!of )\w+ )?$",
            text[: mention.start],
        )
        if (
            lead is None
            or mention.noun.one == mention.noun.many
            or is_one != (lead[1] in ("a", "an") or COUNT_WORDS.get(lead[1]) == 1)
        ):
            return None
        if is_one and self.corpus.chance(0.7):  # as many with several as with one
            return None
        count = 1 if is_one else 2 if lead[1] == "a couple of" else COUNT_WORDS.get(lead[1], 4)
        is_exact = lead[1] in NUMBERS and self.corpus.chance(0.5)

        def worded(count: int) -> str:
            if is_exact:
                amount = NUMBERS[count]
            else:
                amount = self.rng.choice(
                    ["a single", "exactly one", "one", "just one"]
                    if count == 1
                    else ["several", "some", "a number of", "multiple", "a few"]
                )
            return f"{text[: lead.start()]}{amount} {lead[2] or ''}{mention.noun.counted(count)}{text[mention.end :]}"

        wrong = (
            self.rng.choice([n for n in (count - 1, count + 1) if 0 < n < len(NUMBERS)])
            if is_exact
            else 4
            if is_one
            else 1
        )
        return worded(count), worded(wrong)
