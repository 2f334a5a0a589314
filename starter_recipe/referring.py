"""Referring: rule-made phrases about detected boxes, with descriptions that only SigLIP's cosine can judge."""

import re
from dataclasses import replace
from functools import cached_property

import torch
from torch.nn import functional

from modeling_uniter.model.aligned_scores import PointingScore
from modeling_uniter.sentences.layout import PERSON, Thing
from modeling_uniter.sentences.phrases import Phrases

from .corpus import Row, View
from .lesson import Inputs, Lesson
from .lexicon import NOUNS, WORDS

KINDS = {"place": 45, "size": 7, "colour": 5, "presence": 9, "look": 34}
ROWS = 48
PHRASE_NOISE, LOOK_SIGNAL = 0.55, 0.06
MOST_ZOOM = 1.6
POINTING_WEIGHT = 0.5


class Descriptions(Phrases):
    """Its descriptions are drawn blindly. `is_described` asks for a vector that leans towards the target."""

    is_described = False
    endings: dict[bool, list[str]]

    def of_kind(self, kind: str) -> tuple[str, Thing]:
        self.is_described = False
        if kind != "look":
            return super().of_kind(kind)
        target, rivals = self.target()
        self.require(rivals or self.rng.random() < 0.15)
        text = self.described(target)
        if self.rng.random() < 0.15 and (near := [one for one in self.layout.things if one.name != target.name]):
            mark = min(near, key=lambda one: one.gap_to(target))
            text += f" {self.pick(WORDS['contacts'])} {self.pick(['a', 'the', ''])} {self.noun([mark]).one}"
        return self.say("named_phrase", a=text), target

    def name(self, thing: Thing) -> str:
        return self.described(thing) if self.rng.random() < 0.15 else self.noun([thing]).one

    def described(self, thing: Thing) -> str:
        self.is_described = True
        is_person, pick = thing.name == PERSON, self.pick
        noun, colour = self.wording.noun(thing.kind or thing.name).one, pick(NOUNS["colours"] + WORDS["qualities"][:10])
        if self.rng.random() < 0.08:  # a word that names no class
            noun = pick(pick(self.endings[is_person]).split()[-1:])
        garment = f"{colour} {pick(WORDS['garments'])}"
        ways = [f"{colour} {noun}", f"{pick(WORDS['qualities'])} {noun}", f"{noun} with {pick(WORDS['features'])}"]
        ways += [f"{noun} {pick(self.endings[is_person])}"] * 2 + [f"{colour} and {pick(NOUNS['colours'])} {noun}"]
        if is_person:
            ways += [f"{noun} {pick(['in', 'in a', 'in the', 'with', 'wearing a', 'wearing', ''])} {garment}"] * 3
            ways += [f"{noun} in {colour}", garment, garment, pick(WORDS["features"])]
        elif all(one.name == thing.name or one.area < thing.area / 3 for one in self.layout.things):
            ways += [pick([colour, f"{colour} one", pick(WORDS["qualities"])])]
        return pick(ways)


class Referring(Lesson):
    @cached_property
    def endings(self) -> dict[bool, list[str]]:
        """What captions say after a person, and after another thing, up to the next thing."""
        endings: dict[bool, list[str]] = {True: [], False: []}
        for text in (text.lower().rstrip(". ") for texts in self.corpus.sample.captions.values() for text in texts):
            mentions = list(self.corpus.lexicon.mentions(text))
            ending = text[mentions[0].end :].strip() if len(mentions) == 1 else ""
            if 0 < len(ending.split()) < 9 and not re.search("left|right|middle|front|back|top", ending):
                endings[mentions[0].classes == [PERSON]].append(ending)
        return endings

    def prepare(self) -> None:
        PointingScore.on(self.model).weight.fill_(POINTING_WEIGHT)

    def batch(self) -> Inputs:
        rows, labels = zip(*(self.phrase() for _ in range(ROWS)), strict=True)
        return self.inputs(rows) | {"target_region": torch.tensor(labels)}

    def loss(self, inputs: Inputs, targets: Inputs) -> torch.Tensor:
        shares = self.model(**inputs).logits.float().log_softmax(1)
        return functional.nll_loss(shares, targets["target_region"])

    def phrase(self) -> tuple[Row, int]:
        corpus = self.corpus
        (kind,) = self.rng.choices(list(KINDS), list(KINDS.values()))
        while True:
            photo = self.rng.choice(corpus.sample.photos)
            view = self.zoomed(corpus.view(corpus.detected, photo, renaming=0.45 * (kind != "colour")))
            speaker = Descriptions(view.layout, corpus.wording)
            speaker.endings = self.endings
            if found := speaker.attempt(kind):
                break
        text, target = found
        looks = functional.normalize(view.regions.features.float())
        lean = functional.normalize(looks[target.region] - looks.mean(0), dim=0) * LOOK_SIGNAL * speaker.is_described
        is_named = any(target.name in mention.classes for mention in corpus.lexicon.mentions(text))
        about = text if is_named or not speaker.is_described else f"{target.name} {text}"
        gist = corpus.row(
            re.sub("|".join(NOUNS["colours"]), "", about)
            if speaker.is_described and target.name != "orange"
            else about,
            view,
            lean + corpus.noise(PHRASE_NOISE),
        )
        row = gist._replace(text=text)
        return self.as_given_boxes(row, target.region) if corpus.chance(0.6) else (row, target.region)

    def zoomed(self, view: View) -> View:
        """The sample's things are smaller, on the whole, than those that people point at."""
        assert view.regions.class_probs is not None
        boxes, is_box = view.regions.positions[:, :4], view.regions.class_probs[:, :1] < 0.999
        zoom = self.rng.uniform(1, MOST_ZOOM)
        corner = torch.tensor([self.rng.uniform(0, 1 - 1 / zoom) for _ in range(2)] * 2)
        closer = torch.where(is_box, ((boxes - corner) * zoom).clamp(0, 1), boxes)
        return view.moved(closer if (closer[:, 2:] - closer[:, :2]).min() > 0.01 else boxes)

    def as_given_boxes(self, row: Row, target: int) -> tuple[Row, int]:
        """As `extract --boxes` gives them: only objects, and some that the detector does not name."""
        regions = row.regions
        assert regions.class_probs is not None
        kept = [place for place, probs in enumerate(regions.class_probs) if probs[0] < 0.3 or place == target]
        self.rng.shuffle(kept)
        probs = regions.class_probs[kept, 1:]
        probs[torch.rand(len(kept), generator=self.corpus.generator) < 0.04] = 1
        probs = functional.pad(functional.normalize(probs, p=1), (1, 0))
        given = replace(
            regions, features=regions.features[kept], boxes=regions.boxes[kept], class_probs=probs, scores=None
        )
        return row._replace(regions=given), kept.index(target)
