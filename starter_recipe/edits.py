"""A caption, and the same with a few words made wrong by rule. An edit gives None where it does not apply."""

import re
from collections.abc import Callable

from modeling_uniter.sentences.wording import NUMBERS

from .corpus import Corpus
from .lexicon import COUNT_WORDS, NOUNS, WORDS, Mention

Texts = tuple[str, str] | None
Edit = Callable[[Corpus, str, Mention, str], Texts]

ONE, SEVERAL = ["a single", "exactly one", "one", "just one"], ["several", "some", "a number of", "multiple", "a few"]
AMOUNTS = {word: count for word, count in COUNT_WORDS.items() if count}
AMOUNTS |= {"a": 1, "an": 1, "some": 4, "a group of": 4, "a couple of": 2}
AMOUNT_BEFORE = re.compile(rf"\b({'|'.join(AMOUNTS)}) ((?!of )\w+ )?$")


def other_number(corpus: Corpus, text: str, mention: Mention, photo: str) -> Texts:
    """Both sides are worded anew, so that only the photo tells which is true."""
    noun, lead = mention.noun, AMOUNT_BEFORE.search(text[: mention.start])
    if lead is None or noun.one == noun.many or text[mention.start : mention.end] != noun.counted(AMOUNTS[lead[1]]):
        return None
    count, is_exact = AMOUNTS[lead[1]], lead[1] in NUMBERS and corpus.chance(0.4)
    if count == 1 and corpus.chance(0.7):  # most things come alone
        return None

    def worded(count: int) -> str:
        amount = NUMBERS[count] if is_exact else corpus.rng.choice(ONE if count == 1 else SEVERAL)
        return f"{text[: lead.start()]}{amount} {lead[2] or ''}{noun.counted(count)}{text[mention.end :]}"

    near = [other for other in (count - 1, count + 1) if 0 < other < len(NUMBERS)]
    return worded(count), worded(corpus.rng.choice(near) if is_exact else 4 if count == 1 else 1)


def other_preposition(corpus: Corpus, text: str, mention: Mention, photo: str) -> Texts:
    if not (found := [word for word in re.finditer(r"\w+", text) if word[0] in WORDS["prepositions"]]):
        return None
    word = corpus.rng.choice(found)
    other = corpus.rng.choice([one for one in WORDS["prepositions"] if one != word[0]])
    return text, text[: word.start()] + other + text[word.end() :]


def other_class(corpus: Corpus, text: str, mention: Mention, photo: str) -> Texts:
    if (other := _absent_thing(corpus, photo)) is None:
        return None
    is_one = text[mention.start : mention.end] == mention.noun.one
    return text, text[: mention.start] + other.noun.counted(1 if is_one else 2) + text[mention.end :]


def added_class(corpus: Corpus, text: str, mention: Mention, photo: str) -> Texts:
    if (other := _absent_thing(corpus, photo)) is None:
        return None
    link = corpus.rng.choice(["and a", "and a", "with a", "next to a", "and"])
    return text, f"{text[: mention.end]} {link} {other.noun.one}{text[mention.end :]}"


def added_quality(corpus: Corpus, text: str, mention: Mention, photo: str) -> Texts:
    quality = corpus.rng.choice([word for word in WORDS["qualities"] if word not in NOUNS["colours"]])
    return text, f"{text[: mention.start]}{quality} {text[mention.start :]}"


def _absent_thing(corpus: Corpus, photo: str) -> Mention | None:
    """One that some caption names, so that its frequency tells nothing."""
    other = next(corpus.lexicon.mentions(corpus.rng.choice(corpus.captions).text), None)
    is_absent = other and photo in corpus.annotated and {*other.classes} <= {*corpus.annotated[photo].absent}
    return other if is_absent else None


EDIT_SHARES: dict[Edit, float] = {
    other_number: 8,
    other_preposition: 4,
    other_class: 1,
    added_class: 2,
    added_quality: 2,
}
