"""A question about a layout, and its answer as VQA's annotators would write it."""

from collections.abc import Callable, Sequence

from .layout import PERSON, Layout
from .speaker import OPPOSITE, Speaker, leads, toward
from .statements import MOST_COUNTED, OFF_CENTRE

Asked = tuple[str, str]


class Questions(Speaker):
    def of_kind(self, kind: str) -> Asked:
        ways: dict[str, Sequence[Callable[[], Asked]]] = {
            "place": [self.which_side, self.is_beside, self.is_beside, self.what_is_beside, self.what_is_there],
            "number": [*[self.how_many] * 5, self.is_the_count],
            "size": [self.is_larger],
            "colour": [self.what_colour],
            "presence": [lambda: self.is_there(self.group()[0].name, "yes")] * 5 + [self.where],
            "absence": [lambda: self.is_there(self.pick(self.layout.absent), "no")],
        }
        question, answer = self.pick(ways[kind])()
        return (f"{question[0].upper()}{question[1:]}?" if self.rng.random() < 0.8 else question), answer

    def yes_or_no(self, right: str, wrong: str) -> tuple[str, str]:
        return self.pick([(right, "yes"), (wrong, "no")])

    def which_side(self) -> Asked:
        things = self.group()
        side = self.pick([side for side in ("left", "right") if all(toward(side, one) > OFF_CENTRE for one in things)])
        return self.say("ask_side", a=self.noun(things).one), side

    def is_beside(self) -> Asked:
        these, those, nouns = self.two_groups()
        side = self.side_between(these, those)
        asked, answer = self.yes_or_no(side, OPPOSITE[side])
        return self.say("ask_relation", side=self.relation(asked), **nouns), answer

    def what_is_beside(self) -> Asked:
        marks, side = self.group(), self.pick(list(OPPOSITE))
        names = {thing.name for thing in self.layout.things if leads(side, [thing], marks)}
        self.require(len(names) == 1)
        return self.say("ask_neighbour", side=self.relation(side), b=self.noun(marks).one), names.pop()

    def what_is_there(self) -> Asked:
        side = self.pick(list(OPPOSITE))
        names = {thing.name for thing in self.layout.things if toward(side, thing) > OFF_CENTRE}
        self.require(len(names) == 1)
        return self.say("ask_spot", spot=self.spot(side)), names.pop()

    def how_many(self) -> Asked:
        if self.rng.random() < 0.06:
            return self.say("ask_count", plural=self.wording.noun(self.pick(self.layout.absent)).many), "0"
        things = self.group()
        self.require(len(things) <= MOST_COUNTED and (len(things) > 1 or self.rng.random() < 0.3))
        return self.say("ask_count", plural=self.noun(things).many), str(len(things))

    def is_the_count(self) -> Asked:
        things = self.group()
        wrong = self.other_count(len(things))
        self.require(1 < len(things) <= MOST_COUNTED and wrong > 1)
        number, answer = self.yes_or_no(*self.wording.numbers(len(things), wrong))
        return self.say("ask_count_is", n=number, plural=self.noun(things).many), answer

    def is_larger(self) -> Asked:
        these, those, nouns = self.two_groups()
        side, answer = self.yes_or_no(*self.size_between(these, those))
        return self.say("ask_larger", side=side, **nouns), answer

    def what_colour(self) -> Asked:
        things = self.group()
        self.require(things[0].colour and len({thing.colour for thing in things}) == 1)
        rule = "ask_clothes" if things[0].name == PERSON else "ask_colour"
        return self.say(rule, a=self.noun(things).one), str(things[0].colour)

    def is_there(self, name: str, answer: str) -> Asked:
        noun = self.wording.noun(name)
        return self.say("ask_presence", a=noun.one, plural=noun.many), answer

    def where(self) -> Asked:
        self.require(self.layout.scene != Layout.scene)
        return self.say("ask_scene"), self.layout.scene
