"""Sentences with what they claim of each thing, from which a model learns to read. The rules here never see a query."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import NamedTuple

from .layout import PERSON
from .statements import ANY, KINDS, VAGUE, Claim, Drawer, Sayer
from .wording import MORE, NUMBERS, Noun, Wording, marked, word_lists

Row = dict[str, object]

WORD = re.compile(r"[a-z]+|\d+|[,.;?]")
AMOUNTS = {word: (count, count) for count in range(1, len(NUMBERS)) for word in (NUMBERS[count], str(count))}
AMOUNTS |= {"single": (1, 1), "lone": (1, 1), "couple of": (2, 2), "multiple": VAGUE["some"], "some": (1, ANY)}
AMOUNTS |= dict.fromkeys(("several", "few", "group of", "bunch of"), VAGUE["several"])
AMOUNTS |= dict.fromkeys(("many", "lots of", "lot of", "crowd of", "herd of", "flock of"), VAGUE["crowd"])
PLAIN = {"a", "an", "the", "and", "with", "of", ",", ".", *" ".join(AMOUNTS).split()}  # these say no more than claims
# With one of these, the plain reading of people's text may be wrong, so only its names are taught.
TRICKY = re.compile(
    r"\?|\b(left|right|above|below|under\w*|beneath|over|top|bottom|middle|center|corner|no|not|nobody|without|empty|"
    r"deserted|crowd|or|than|least|most|alone|pair|\w+n't|what|how|which)\b"
)
# A question with no other words beside its noun asks only whether that is there, or how many there are.
ASKING = re.compile(
    r"(is|are|do|can|does|how many)( (is|are|there|an?|any|you|see|be|seen|in|the|this|that|photo|picture|image|scene|"
    r"show|shown|have|contain|visible|present|pictured|here|_))+ \?"
)
ANYONE = ("anyone", "anybody", "someone", "somebody")
READ_KINDS = {"place": 10, "number": 10, "presence": 4, "absence": 8, "size": 0.3, "colour": 0.5}


class Mention(NamedTuple):
    start: int
    end: int
    name: str  # its class, if it means just that; otherwise its own word, in the singular
    classes: tuple[str, ...]  # that its things may be of

    @property
    def is_exact(self) -> bool:
        return self.classes == (self.name,)


class Lexicon:
    """The words for a detector's classes, and the other nouns of some captions."""

    def __init__(self, classes: Collection[str], captions: Iterable[str] = ()) -> None:
        lists, self.classes = word_lists("nouns"), classes
        self.stops, self.leading = {*lists["joining"], *",.;?"}, set(lists["leading"])
        self.names: dict[str, str] = {}
        self.classes_of: dict[str, tuple[str, ...]] = defaultdict(tuple)
        self.nouns: dict[str, Noun] = {}
        for word, names in lists["broader"].items():
            self._add(word, word, [name for name in names if name in classes])
        for name in classes:
            for word in lists["narrower"].get(name, ()):
                self._add(word, Noun.parse(word).one, [*self.classes_of[Noun.parse(word).one], name])
        for name in [*lists["people"] * (PERSON in classes), *classes]:
            for word in [name, *lists["synonyms"].get(name, ())]:
                self._add(word, name, [name if name in classes else PERSON])
        self.loose = sorted({name for name in self.names.values() if name not in classes})
        others = [noun for noun in map(Noun.parse, lists["others"]) if noun.one not in self.names]
        self.others = [noun.one for noun in others]
        self.names |= {form: noun.one for noun in others for form in noun}
        self.nouns |= {noun.one: noun for noun in others}

        self.counts, self.qualities = self._mine(captions)
        for word in self.counts.keys() - self.names.keys() - set(lists["abstract"]):
            stems = (word[:-3] + "y", word[:-2], word[:-1])
            one = next((stem for stem in stems if stem in self.counts and Noun.parse(stem).many == word), word)
            self.names[word], self.nouns[one] = one, Noun(one, one) if one.endswith("s") else Noun.parse(one)
        self.open = sorted(self.nouns.keys() - self.loose - {*classes})

    def _add(self, word: str, name: str, classes: Sequence[str]) -> None:
        if classes:
            self.classes_of[name] = tuple(dict.fromkeys(classes))
            self.names |= dict.fromkeys(noun := Noun.parse(word), name)
            if noun.one == name:
                self.nouns[name] = noun

    def _mine(self, captions: Iterable[str]) -> tuple[Counter[str], list[str]]:
        """After "a" or "the", a noun often ends its phrase, and a quality hardly ever does."""
        seen, led, ending = Counter[str](), Counter[str](), Counter[str]()
        for caption in captions:
            words = [".", *WORD.findall(caption.lower()), "."]
            for before, word, after in zip(words, words[1:], words[2:], strict=False):
                if word.isalpha() and word not in self.stops | self.leading and word not in AMOUNTS:
                    seen[word] += 1
                    led[word] += before in self.leading
                    ending[word] += before in self.leading and after in self.stops
        nouns = {
            w: seen[w] for w in seen if ending[w] > max(1, 0.3 * led[w]) and led[w] > 0.08 * seen[w] and len(w) > 2
        }
        qualities = (word for word in seen if led[word] > 4 + 10 * ending[word] and word not in self.names)
        return Counter(nouns), [word for word in qualities if not TRICKY.search(word)]

    def mentions(self, text: str) -> Iterator[Mention]:
        """Nouns in a row are one mention, of what the last one names: a "train station" is no train."""
        words, found, place = list(WORD.finditer(text.lower())), list[Mention | None](), 0
        while place < len(words):
            parts = (words[place : place + length] for length in (3, 2, 1))
            own = next((part for part in parts if " ".join(word[0] for word in part) in self.names), [])
            place += len(own) or 1
            name = self.names.get(" ".join(word[0] for word in own))
            is_colour = name == "orange" and place < len(words) and words[place][0] not in self.stops
            mention = Mention(own[0].start(), own[-1].end(), name, self.classes_of[name]) if name else None
            found.append(None if is_colour else mention)
        for is_noun, run in groupby(found, bool):
            if is_noun:
                *others, last = filter(None, run)
                start = others[-1].start if others else last.start
                yield last._replace(start=start, name=text[start : last.end].lower()) if others else last


class Readings:
    """Rows of `text` and `claims`."""

    def __init__(self, lexicon: Lexicon, captions: Sequence[str], rng: random.Random) -> None:
        self.lexicon, self.captions, self.rng, self.wording = lexicon, captions, rng, Wording(rng)
        self.classes = list(lexicon.classes)
        self.common = [word for word in lexicon.open if lexicon.counts[word] > 30] or lexicon.open

    def rule_made(self) -> Row:
        rng = self.rng
        (kind,) = rng.choices(KINDS, [READ_KINDS[kind] for kind in KINDS])
        drawer = Drawer(rng, lambda _: rng.choice([1, 2, 2, 3, 3, *range(1, 12)]))
        names = [self.name() for _ in range(3)]
        if kind == "absence" and PERSON in self.classes and rng.random() < 0.2:  # the commonest of these searches
            names[:2] = PERSON, rng.choice(self.wording.places)
        claims = rng.choice(drawer.forms(kind))(*names)
        if rng.random() < 0.08 and len(claims) < 3:
            claims = (Claim(rng.choice(self.wording.places)), *claims)
        words = [self.noun(claim.name) for claim in claims]
        sayer, things = Sayer(self.wording, claims, words), [self.thing(claim) for claim in claims]
        for place, noun in enumerate(sayer.nouns):
            if rng.random() < 0.09 and self.lexicon.qualities:
                quality = rng.choice(rng.choice([self.lexicon.qualities, word_lists("nouns")["colours"]]))
                sayer.nouns[place] = Noun(*(f"{MORE}{quality} {form}" for form in noun))
            elif claims[place].name in word_lists("nouns")["vessels"] and rng.random() < 0.1:
                sayer.nouns[place] = Noun(*(f"{MORE}empty {form}" for form in noun))
        sentence = marked(sayer.sentence(self.ending(things) if rng.random() < 0.2 else ""))
        for place, thing in enumerate(things):
            thing["start"], thing["end"] = sentence.spans.get(place, (0, 0))
        return _row(sentence.text, [thing for thing in things if thing["end"]], sentence.says_more)

    def asked(self) -> Row:
        name = self.name()
        noun = self.noun(name).marked(0)
        if self.rng.random() < 0.04:
            name, sign = "sign", f"{MORE}no {self.wording.say('forbidden')} {Noun.parse('sign').marked(0).one}"
            worded = self.wording.say("framed", claim=self.rng.choice([sign, f"a {sign}"]))
        elif PERSON in self.classes and self.rng.random() < 0.03:
            name, anyone = PERSON, Noun(self.rng.choice(ANYONE), "").marked(0).one
            worded = self.wording.say("ask_anyone", a=anyone) + self.rng.choice(["?", "?", ""])
        else:
            worded = self.wording.say("ask_plainly", a=noun.one, plural=noun.many) + self.rng.choice(["?", "?", ""])
        sentence = marked(worded)
        start, end = sentence.spans[0]
        return _row(sentence.text, [self.thing(Claim(name)) | {"start": start, "end": end}], sentence.says_more)

    def name(self) -> str:
        lexicon, rng = self.lexicon, self.rng
        people = [PERSON, PERSON, *word_lists("nouns")["people"]] * (PERSON in self.classes)
        pools = [self.classes, people, lexicon.loose, self.common, lexicon.open, lexicon.others, self.wording.places]
        (pool,) = rng.choices(pools, [50, 17, 12, 7, 12, 10, 4])
        name = rng.choice(pool or self.classes)
        if pool is lexicon.open and rng.random() < 0.25:  # a noun is known by its place, however rare it is
            return self.scrambled(name) if rng.random() < 0.6 else f"{self.name().split()[-1]} {name}"
        return name

    def noun(self, name: str) -> Noun:
        known = self.lexicon.nouns.get(name)
        return known if known and name not in self.wording.synonyms else self.wording.noun(name)

    def thing(self, claim: Claim) -> Row:
        classes = self.lexicon.classes_of.get(claim.name, ())
        fields = {name: value for name, value in asdict(claim).items() if name not in ("name", "quality")}
        return {"names": classes, "is_exact": classes == (claim.name,)} | fields

    def ending(self, things: list[Row]) -> str:
        """What a caption says after its first thing, or a link to another. Its own things join `things`."""
        if not self.captions or self.rng.random() < 0.3:
            things.append(self.thing(Claim(name := self.name())))
            link = f"{self.wording.say('link')} {self.rng.choice(['a', 'the'])}"
            return f"{link} {self.noun(name).marked(len(things) - 1).one}"
        caption = self.rng.choice(self.captions).lower().rstrip(". ")
        if not (mentions := list(self.lexicon.mentions(caption))) or TRICKY.search(caption):
            return ""
        first, later = mentions[0], mentions[1:][: self.rng.randint(0, 2)]
        with_next_word = " ".join([caption[: first.end], *caption[first.end :].split()[:1]])
        ending = caption[: later[-1].end] if later else with_next_word
        if not later and (not ending.endswith("ing") or ending == caption[: first.end]):
            return ""
        if later and caption[first.end : later[0].start].strip(" ,").split()[:1] in (["and"], ["with"], []):
            return ""  # that would say no more than that both are there
        for mention in reversed(later):
            things.append(self.plainly(caption, mention))
            noun = Noun(caption[mention.start : mention.end], "").marked(len(things) - 1)
            ending = ending[: mention.start] + noun.one + ending[mention.end :]
        return ending[first.end :]

    def plainly(self, text: str, mention: Mention) -> Row:
        """As many as the words just before it say."""
        before, bounds, lexicon = WORD.findall(text[: mention.start].lower())[-4:], (1, ANY), self.lexicon
        while before and bounds == (1, ANY):
            bounds = AMOUNTS.get(" ".join(before[-2:])) or AMOUNTS.get(before[-1]) or bounds
            if (word := before.pop()) in lexicon.stops | lexicon.leading or word in lexicon.names:
                break
        return _named(mention) | {"least": bounds[0], "most": bounds[1]}

    def written(self, text: str) -> Row:
        """People's own text."""
        mentions = list(self.lexicon.mentions(text))
        rest = text.lower()
        for mention in reversed(mentions):
            rest = f"{rest[: mention.start]}_{rest[mention.end :]}"
        if "?" in text and len(mentions) == 1 and ASKING.fullmatch(" ".join(rest.replace("?", " ?").split())):
            return _row(text, [_named(mentions[0]) | {"least": 1, "most": ANY}], False)
        if TRICKY.search(text.lower()):
            return _row(text, list(map(_named, mentions)), "?" in text or None)
        return _row(text, [self.plainly(text, mention) for mention in mentions], not {*WORD.findall(rest)} <= PLAIN)

    def unreadable(self) -> Row:
        """Only the dual encoder can judge another language, or a pile of words such as a product's title."""
        rng, lexicon = self.rng, self.lexicon
        if rng.random() < 0.15:
            words = rng.choices(lexicon.qualities or self.classes, k=rng.randint(1, 2))
            return self.written(" ".join(words))
        if rng.random() < 0.5:
            text = marked(self.wording.say("framed", claim=rng.choice(self.captions or self.classes))).text
            words = [word if rng.random() < 0.1 else self.scrambled(word) for word in text.split()[: rng.randint(2, 9)]]
        else:
            brand = [self.scrambled(self.name()) for _ in range(rng.randint(1, 2))]
            whom = Noun.parse(rng.choice(["man/men", "woman/women", "girl", "boy", "kid", "lady"])).many
            whom += rng.choice(["", "", "'s"])
            qualities = rng.choices(lexicon.qualities or brand, k=rng.randint(1, 2))
            words = [word.title() for word in [*brand, whom, *qualities, rng.choice(self.common or brand)]]
        return _row(" ".join(words), [], True)

    def scrambled(self, text: str) -> str:
        shift, vowels, consonants = self.rng.randint(1, 4), "aeiou", "bcdfghklmnprstvz"
        turned = vowels[shift:] + vowels[:shift] + consonants[shift:] + consonants[:shift]
        return text.lower().translate(str.maketrans(vowels + consonants, turned))


def _named(mention: Mention) -> Row:
    return {"start": mention.start, "end": mention.end, "names": mention.classes, "is_exact": mention.is_exact}


def _row(text: str, things: list[Row], says_more: bool | None) -> Row:
    stated = [{name: value for name, value in thing.items() if value is not None} for thing in things]
    return {"text": text, "claims": {"things": stated, "says_more": says_more}}
