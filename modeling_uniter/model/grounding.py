"""The starter's addition: words are bound to the regions that they name, and each claim gets its probability.

A small Transformer does not find this binding by itself, and without it learns neither place nor number. So before the
first layer each noun is told how many such things there are and where, and each region how it stands to its rivals.
The order and the scales of all that is computed here are part of the checkpoint format.
"""

import math
from typing import NamedTuple, cast

import torch
from torch import nn
from torch.nn import functional

from .additions import ENCODER, Addition, Pair, Part, without_autocast
from .configuration_uniter import MATCHING_TASKS, UniterConfig
from .packing import PhotoInputs, TextInputs
from .reading import COUNTS, PIECE, Claims, Classes, Reader, Vocabulary, claims_of
from .shared_space import (
    COSINE_SCALE,
    EVEN_COSINE,
    OFFSET_SIZE,
    RANK_SIZE,
    REGION_SHARE,
    TINY,
    AnswerVectors,
    EvidenceInput,
    offsets,
    places_of,
    prominence_of,
    ranks,
    require_aligned_inputs,
    seen_classes,
    whole_photo,
)

USUAL_COSINE, COSINE_SPREAD = 0.05, 0.03
SAME_NAME = 0.99
SURE_ODDS, LOWEST_ODDS = 1.0, 6.0  # the detector's log-odds at which a box counts as a half, and those of no box
OFF_CENTRE, EDGE = 0.16, 15.0  # where a side begins, in a photo from −1 to 1, and how sharply
THING_EVIDENCE = 2 * (COUNTS + 1) + 13 + OFFSET_SIZE
WORD_EVIDENCE = THING_EVIDENCE + 5
REGION_EVIDENCE = 2 * RANK_SIZE + OFFSET_SIZE + 23
JOINT_RANGE = 4.0
SHORT = 10  # tokens. The dual encoder's cosines are lower for a shorter text, however true it is
LEAST_TRUTH = 1e-3  # of one claim, so that photos which all fail it still have an order
POINTING_WEIGHT = 0.7
ASKED_ODDS = 1.5  # who points at a thing, or asks about it, expects it more than who searches
NAMED_REGIONS, EVEN_LEAD = 3, 1.5  # chosen on training photos, asked for things that are easily confused with theirs


class Scene(NamedTuple):
    """What the model sees of B photos' K regions. One that is padding or masked is not `seen`."""

    seen: torch.Tensor
    places: torch.Tensor  # B,K,5: the centre from −1 to 1, the half sides, and the log of the area
    classes: torch.Tensor  # B,K,C without the background
    looks: torch.Tensor  # B,K,D of unit length, or zeros
    whole: torch.Tensor  # B,D: the look of the whole photo
    overlaps: torch.Tensor  # B,K,K: the IoU of each box with every other

    @classmethod
    def of(cls, photo: PhotoInputs, num_classes: int) -> "Scene":
        assert photo.region_features is not None and photo.region_positions is not None
        seen, classes = seen_classes(photo, num_classes)
        features, boxes = photo.region_features.float(), photo.region_positions.float()
        # A search runs this on every candidate. As a graph, `normalize` is slow, and so is a last axis of two.
        looks = features * (seen * (features * features).sum(2).clamp(min=1e-24).rsqrt())[..., None]
        starts, ends = boxes[..., :2].mT[..., None], boxes[..., 2:4].mT[..., None]
        sides = (torch.minimum(ends, ends.mT) - torch.maximum(starts, starts.mT)).clamp(min=0)
        shared = sides[:, 0] * sides[:, 1]
        overlaps = shared / (boxes[:, :, None, 6] + boxes[:, None, :, 6] - shared).clamp(min=TINY**2)
        overlaps = overlaps * (1 - torch.eye(seen.shape[1], device=seen.device)) * seen[:, None]
        whole = whole_photo(photo._replace(region_features=looks))
        return cls(seen, places_of(boxes), classes, looks, whole, overlaps)

    @property
    def confidence(self) -> torch.Tensor:
        return self.classes.sum(2)

    @property
    def has_looks(self) -> torch.Tensor:
        """B,1. A photo that is known only by its boxes has none."""
        return (self.whole.abs().sum(1, keepdim=True) > 0).float()


class Found(NamedTuple):
    """What B photos have of their sentences' M things."""

    claims: Claims
    scene: Scene
    members: torch.Tensor  # B,M,K: the probability that a region is one of them
    counts: torch.Tensor  # B,M,COUNTS: the probability that there are so many
    placed: torch.Tensor  # B,M: the probability that they are where the sentence says, if they are there

    @property
    def presence(self) -> torch.Tensor:
        return 1 - self.counts[..., 0]

    @property
    def shares(self) -> torch.Tensor:
        """B,M,K: which region is the thing, if only one is meant. People speak of large ones."""
        weights = self.members**3 * prominence_of(self.scene.places)[:, None]
        return weights / (weights.sum(2, keepdim=True) + TINY)


class Network(nn.Sequential):
    """A correction to a logit, from a few measures. It begins as none."""

    def __init__(self, inputs: int, size: int = 32) -> None:
        super().__init__(nn.Linear(inputs, size), nn.GELU(), nn.Linear(size, 1))

    def correction(self, *measures: torch.Tensor) -> torch.Tensor:
        stacked = torch.stack(torch.broadcast_tensors(*measures), -1)
        return self(stacked.to(next(self.parameters()).dtype))[..., 0].float()


def odds_of(shares: torch.Tensor) -> torch.Tensor:
    return shares.clamp(TINY, 1 - TINY).logit().clamp(-LOWEST_ODDS, LOWEST_ODDS)


def fit_of(cosines: torch.Tensor) -> torch.Tensor:
    return (cosines - USUAL_COSINE) / COSINE_SPREAD


class Perception(Part):
    """From the detector's confidence and the dual encoder's cosines to probabilities, alike for every thing.

    A box with the wrong class, or with none, can so be a thing whose name the detector does not know.
    """

    centres: torch.Tensor

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.register_buffer("centres", torch.zeros(2, config.region_feature_size))  # the mean photo and word
        self.member, self.count, self.place = Network(14 + Classes.TRAITS), Network(13 + Classes.TRAITS), Network(7)

    def forward(self, claims: Claims, scene: Scene, classes: Classes) -> Found:
        members, counts = self.things(claims.names, claims.exact, claims.vectors, scene, classes)
        return Found(claims, scene, members, counts, self.placed(claims, scene, members))

    def things(
        self, names: torch.Tensor, exact: torch.Tensor, vectors: torch.Tensor, scene: Scene, classes: Classes
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`members` and `counts`. Every measure is of the shape B,M,K or can be stretched to it."""
        seen, class_vectors, has_looks = scene.seen[:, None], classes.vectors.float(), scene.has_looks[..., None]
        usual_photo, usual_word = self.centres.float()
        detected, confidence = names @ scene.classes.mT, scene.confidence[:, None]
        fit, whole_fit = fit_of(vectors @ scene.looks.mT), fit_of(vectors @ scene.whole[..., None])
        best_fit = fit.masked_fill(~seen, -LOWEST_ODDS).amax(2, keepdim=True)
        class_fits = fit_of(scene.looks @ class_vectors.T)
        own_fit = (functional.normalize(scene.classes, p=1, dim=2) * class_fits).sum(2)[:, None]
        leaders, is_own = class_fits.topk(2).values[:, None], (vectors @ class_vectors.T > SAME_NAME).float()
        is_leader = is_own @ (class_fits == leaders[:, 0, :, :1]).float().mT
        rival_fit = leaders[..., 0].lerp(leaders[..., 1], is_leader.clamp(max=1))  # of the best other name
        kind_fit = fit_of(functional.normalize(names, p=1, dim=2) @ classes.middles.float() @ scene.looks.mT)
        is_ahead = (detected[:, :, None] > detected[..., None] + 0.01) * detected[:, :, None]
        doubled = (is_ahead * scene.overlaps[:, None]).amax(3)
        is_known, area = names.amax(2, keepdim=True), scene.places[:, None, :, 4]
        traits = (functional.normalize(names, p=1, dim=2) @ classes.traits.float())[:, :, None].unbind(3)
        of_thing = (is_known, exact[..., None], whole_fit, best_fit, fit_of(vectors @ usual_photo)[..., None], *traits)

        of_region = (odds_of(detected) / 3, odds_of(confidence) / 3, (confidence > 0).float(), area, 2 * doubled)
        fits = (
            fit,
            3 * is_known * (1 - exact[..., None]) * (fit - kind_fit),
            fit - rival_fit,
            (confidence > 0) * (fit - own_fit),
        )
        odds = odds_of(detected) - SURE_ODDS + has_looks * 3 * self.member.correction(*of_thing, *of_region, *fits)
        members = odds.sigmoid() * seen

        # The likeliest box decides whether there is one, the next whether there are two, and so on.
        ranked = functional.pad(odds_of(members), (0, COUNTS), value=-LOWEST_ODDS).topk(COUNTS).values
        own, steps = ranked[..., :-1], torch.arange(1, COUNTS, device=odds.device)
        total = members.sum(2, keepdim=True)
        size = (members * area).sum(2, keepdim=True) / (total + 0.1)
        of_step = (own / 3, ranked[..., 1:] / 3, ranked[..., :1] / 3, steps.log(), (steps == 1).float())
        of_photo = (total.log1p(), size, fit_of(scene.whole @ usual_word)[:, None, None])
        goes_on = own.clamp(min=-4) + has_looks * 3 * self.count.correction(*of_thing, *of_step, *of_photo)
        at_least = functional.pad(functional.logsigmoid(goes_on).cumsum(2).exp(), (1, 0), value=1.0)
        return members, at_least - functional.pad(at_least[..., 1:], (0, 1))

    def placed(self, claims: Claims, scene: Scene, members: torch.Tensor) -> torch.Tensor:
        others, is_related = claims.other @ members, claims.relation[..., 1:5].sum(2, keepdim=True)
        x, y = scene.places[..., 0], scene.places[..., 1]
        reaches = torch.stack([x, -x, y, -y], 1)[..., None]
        sides = (1.5 * EDGE * (reaches.mT - reaches - 0.05)).sigmoid()  # from each region to each other one
        apart = 1 - torch.eye(members.shape[2], device=members.device)
        measures = []
        for power in (1, 3):
            weights, landmarks = members**power, others**power
            beside = (claims.relation[..., 1:5].mT[..., None] * (landmarks[:, None] @ (sides * apart).mT)).sum(1)
            right = weights * inside(claims, scene) * (1 - is_related + beside)
            wrong = weights * (1 - is_related + is_related * (landmarks @ apart)) - right
            measures += [(part.sum(2).clamp(min=0) + 0.02).log() for part in (right, wrong)]
        seen = (members.amax(2), others.amax(2) * is_related[..., 0], is_related[..., 0])
        odds = measures[2] - measures[3] - 1 + 3 * self.place.correction(*(one / 2 for one in measures), *seen)
        return odds.sigmoid()


def inside(claims: Claims, scene: Scene) -> torch.Tensor:
    """B,M,K: whether a region lies in the part of the photo that is claimed for a thing."""
    x, y = scene.places[..., 0], scene.places[..., 1]
    leads = [-x, x, 2.5 * OFF_CENTRE - torch.maximum(x.abs(), y.abs() / 2), -y, y]
    parts = (EDGE * (torch.stack(leads, 1) - OFF_CENTRE)).sigmoid()
    across = claims.across[..., :1] + claims.across[..., 1:] @ parts[:, :3]
    return across * (claims.upright[..., :1] + claims.upright[..., 1:] @ parts[:, 3:])


class Grounding(Addition):
    name, entry, tasks, is_frozen = "grounding", "grounding", (ENCODER,), False
    needs = ("aligned",)
    frozen_parts = ("vocabulary", "classes", "reader", "perception")

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        size = config.hidden_size
        self.vocabulary, self.classes = Vocabulary(config), Classes(config)
        self.reader, self.perception = Reader(config), Perception(config)
        self.class_input, self.member_input = nn.Linear(size, size), nn.Linear(size, size, bias=False)
        self.word_input = EvidenceInput(WORD_EVIDENCE, size)
        self.region_input = EvidenceInput(REGION_EVIDENCE, size)

    def word_vectors(self, text: TextInputs, encoder: nn.Module) -> torch.Tensor:
        if text.input_ids is None:
            assert text.inputs_embeds is not None
            return text.inputs_embeds
        return encoder.get_submodule("embeddings.word_embeddings")(text.input_ids * text.real())

    def read(self, text: TextInputs, encoder: nn.Module) -> Claims:
        """A sentence that is in the batch several times, as in a search, is read once."""
        words, real, rows = self.word_vectors(text, encoder), text.real(), None
        if text.input_ids is not None:  # no loss should bend the word table to change what is read
            words = words.detach()
        if text.input_ids is not None and not torch.compiler.is_compiling():
            _, rows = torch.unique((text.input_ids + 1) * real, dim=0, return_inverse=True)
        if rows is None or int(rows.max()) + 1 == len(rows):
            logits = self.reader(words, real, self.classes)
        else:
            firsts = rows.new_empty(int(rows.max()) + 1).scatter_(0, rows, torch.arange(len(rows), device=rows.device))
            logits = {name: one[rows] for name, one in self.reader(words[firsts], real[firsts], self.classes).items()}
        with without_autocast(words):
            return claims_of(logits, words, text, self.vocabulary, self.classes)

    def find(self, claims: Claims, photo: PhotoInputs) -> Found:
        with without_autocast(claims.names):
            return self.perception(claims, Scene.of(photo, claims.names.shape[2]), self.classes)

    def join(self, pair: Pair, model: nn.Module) -> Pair:
        words, regions = pair.words, pair.regions
        if words is None or regions is None:
            return pair
        if self.is_fed and pair.found is None:
            require_aligned_inputs(pair.text, pair.photo)
        found = pair.found or self.find(self.read(pair.text, model), pair.photo)
        with without_autocast(found.members):
            of_words, of_regions = _word_evidence(found), _region_evidence(found)
            named = functional.normalize(found.scene.classes, p=1, dim=2, eps=0.5) @ self.classes.spellings.float()
            members = found.claims.tokens.mT @ (found.shares * found.presence[..., None])
        regions = regions.plus(self.region_input(of_regions, regions, words) + self.class_input(regions.packed(named)))
        its_regions = words.packed(members.to(regions.tokens.dtype) @ regions.slots())
        words = words.plus(self.word_input(of_words, words, words) + self.member_input(its_regions))
        return pair._replace(words=words, regions=regions, found=found)


def _word_evidence(found: Found) -> torch.Tensor:
    """B,T,WORD_EVIDENCE. What only the looks tell has inputs of its own, so that it is silent where there are none."""
    claims, scene = found.claims, found.scene
    is_known, presence = claims.names.amax(2, keepdim=True), found.presence[..., None]
    is_looked_for = (1 - is_known) * scene.has_looks[..., None]
    amounts = torch.cat([2 * found.counts, odds_of(presence) / 3], 2)
    place = found.shares @ scene.places
    centres = torch.cat([scene.places[..., :2], -scene.places[..., :2]], 2)
    reach = ((centres[:, None] + 1) * (found.members[..., None] ** 2)).amax(2)
    following = (functional.pad(one[:, 1:], (0, 0, 0, 1)) for one in (place, presence * claims.is_thing[..., None]))
    to_next = offsets(place, presence, *following)
    verdict = (claims.has_place * (2 * found.placed - 1))[..., None]
    own = [place, reach, verdict, found.members.sum(2, keepdim=True).log1p(), to_next]
    parts = [is_known * amounts, is_looked_for * amounts, (is_known + is_looked_for) * torch.cat(own, 2)]
    things = torch.cat([*parts, is_known, torch.ones_like(is_known)], 2)

    is_compared = scene.has_looks[..., None] * (claims.word_vectors.abs().sum(2, keepdim=True) > 0)
    whole = fit_of(claims.word_vectors @ scene.whole[..., None])
    each = fit_of(claims.word_vectors @ scene.looks.mT)
    best = each.masked_fill(~scene.seen[:, None], -LOWEST_ODDS).amax(2, keepdim=True)
    subject = fit_of(claims.word_vectors @ functional.normalize(found.shares[:, :1] @ scene.looks, dim=2).mT)
    crowd = scene.confidence.sum(1, keepdim=True).log1p()[:, None].expand_as(whole)
    fits = is_compared * torch.cat([whole, best, subject, torch.ones_like(whole)], 2)
    return torch.cat([claims.tokens.mT @ things, fits / 2, crowd], 2)


def _region_evidence(found: Found) -> torch.Tensor:
    """B,K,REGION_EVIDENCE. A phrase's first thing with a class is likely its subject, and the next a landmark."""
    claims, scene = found.claims, found.scene
    is_known = claims.names.amax(2)
    turns = is_known.cumsum(1) * is_known
    subject, landmark = ((turns == turn).float()[:, None] for turn in (1, 2))
    detected = claims.names @ scene.classes.mT
    nameless = ((1 - is_known) * claims.is_thing)[..., None] * scene.has_looks[..., None] * found.members
    roles = [subject @ detected, landmark @ detected, detected.amax(1, keepdim=True), nameless.amax(1, keepdim=True)]
    touching = ((landmark @ found.members) * scene.overlaps.sqrt()).amax(2, keepdim=True)
    to_landmark = offsets(scene.places, 1, landmark @ found.shares @ scene.places, landmark @ found.presence[..., None])

    confidence, prominence = scene.confidence, prominence_of(scene.places)
    alike = (scene.classes @ scene.classes.mT + roles[0].mT * roles[0]).clamp(max=1)
    apart = (1 - torch.eye(scene.seen.shape[1], device=alike.device)) * (scene.overlaps < 0.6) * prominence[:, None]
    bottom = scene.places[..., 1:2] + scene.places[..., 3:4]
    measures = torch.cat([scene.places[..., :2], scene.places[..., 4:], bottom], 2)
    own = [
        confidence,
        odds_of(confidence).clamp(min=0) / 3,
        scene.classes.amax(2),
        (confidence > 0).float(),
        prominence,
    ]
    off_centre = scene.places[..., :2].abs()
    at_edge = (EDGE * 4 * (off_centre + scene.places[..., 2:4] - 0.97)).sigmoid()
    covered = (scene.overlaps * confidence[:, None]).amax(2, keepdim=True)
    parts = [torch.stack(own, 2), scene.places, off_centre, off_centre.sum(2, keepdim=True), at_edge, bottom, covered]
    parts += [torch.cat(roles, 1).mT, subject.sum(2, keepdim=True).expand_as(bottom), touching, to_landmark]
    return torch.cat([*parts, *(ranks(likeness * apart, measures) for likeness in (alike, confidence[:, None]))], 2)


class GroundedScore(Addition):
    entry = "grounding"
    is_frozen = False


def _grounding(head: nn.Module) -> Grounding:
    return Grounding.on(head.get_submodule("uniter"))


def sentence_cosines(found: Found) -> tuple[torch.Tensor, torch.Tensor]:
    """The dual encoder's, with each region (B,K) and with the whole photo (B,1)."""
    scene, sentence = found.scene, found.claims.sentence
    return (scene.looks * sentence[:, None]).sum(2), (scene.whole * sentence).sum(1, keepdim=True)


class Truth(GroundedScore):
    """The log-odds that the whole sentence is true of the photo.

    Number, place and absence are factors, so that nothing makes up for a wrong one. That the things are there is
    weighed together with the dual encoder and the Transformer, who judge whatever else it says.
    """

    name, tasks = "truth", MATCHING_TASKS
    centres: torch.Tensor
    # Each term's weight for a sentence that says no more than its claims, and what is added for one that does.
    START = {
        "presence": (1.0, -0.9, 0.0, 0.0),
        "log_presence": (0.0, 0.2, 0.0, 0.0),
        "cosine": (0.05, 0.9, 0.1, 0.0),
        "best_region": (0.0, REGION_SHARE, 0.0, 0.0),
        "photo_hubness": (0.0, 0.0, 0.0, 0.0),
        "text_hubness": (0.0, 0.0, 0.0, 0.0),
        "bias": (0.3, -2.0, 0.0, -1.0),
    }

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.changes = nn.Parameter(torch.zeros(len(self.START), 4))
        self.leniency = nn.Parameter(torch.zeros(4))
        # The Transformer's weight where the sentence says more than its claims, and what fine-tuning adds for any.
        self.joint, self.joint_always = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
        self.register_buffer("centres", torch.zeros(2, config.region_feature_size))  # the mean photo and sentence

    def claims_hold(self, found: Found) -> tuple[torch.Tensor, torch.Tensor]:
        """B,1 twice: the log-probabilities that the wanted things are there, and that the rest holds if they are."""
        claims, counts, presence = found.claims, found.counts, found.presence.clamp(min=TINY)
        # A sentence that says more may mean only some of them: "two red cars" allows other cars.
        surplus, shortfall, misplaced, unwanted = (
            claims.says_more * (self.leniency.float()[:, None, None] - 1.5).sigmoid()
        )
        reached = 1 - (1 - claims.counts).clamp(min=TINY).log().cumsum(2).exp()
        allowed = claims.counts + (1 - claims.counts) * (shortfall[..., None].lerp(surplus[..., None], reached))
        counted = (allowed * counts)[..., 1:].sum(2) / presence
        fewer = claims.other @ functional.pad(counts.cumsum(2)[..., :-1], (1, 0))
        outnumbers = 1 - claims.relation[..., 5] * (1 - (counts * fewer).sum(2) / presence)
        wanted = counted * outnumbers * (1 - claims.has_place * (1 - misplaced) * (1 - found.placed))
        clear = (1 - found.members * inside(claims, found.scene)).clamp(min=TINY).log().sum(2).exp()
        optional = (claims.counts * counts).sum(2).lerp(clear, claims.has_place)
        optional = optional + (1 - optional) * unwanted * LEAST_TRUTH**0.5
        holds = wanted.lerp(optional, claims.counts[..., 0]).clamp(0, 1)
        rest = claims.is_thing * (LEAST_TRUTH + (1 - LEAST_TRUTH) * holds).log()
        return (claims.is_wanted * presence.log()).sum(1, keepdim=True), rest.sum(1, keepdim=True)

    def weights(self, claims: Claims) -> torch.Tensor:
        """B,len(START)."""
        is_loose, more = (claims.is_wanted * (1 - claims.exact)).amax(1, keepdim=True), claims.says_more
        brevity = (claims.length / SHORT).log().clamp(max=0)
        kind = torch.cat([torch.ones_like(more), more, (1 - more) * is_loose, more * brevity], 1)
        weights = kind @ (kind.new_tensor(list(self.START.values())) + self.changes.float()).T
        # What was learnt on captions misleads on a text in which no thing is read, such as a product's title.
        is_of_captions = kind.new_tensor([name.endswith("hubness") for name in self.START])
        return weights * (1 - is_of_captions * (1 - claims.is_thing[:, :1]))

    def reach(self, claims: Claims) -> torch.Tensor:
        """B,1: the most that the Transformer adds to the log-odds. A search runs it only where that can matter."""
        is_judged = claims.says_more * claims.is_thing[:, :1]
        return JOINT_RANGE * ((0.1 + self.joint.float()) * is_judged + 10 * self.joint_always.float())

    def forward(self, found: Found, joint: torch.Tensor) -> torch.Tensor:
        """B,1. `joint` is the Transformer's own say, from −1 to 1."""
        claims, scene, (there, rest) = found.claims, found.scene, self.claims_hold(found)
        parts, whole = sentence_cosines(found)
        usual_photo, usual_text = self.centres.float()
        terms = {
            "presence": odds_of(there.exp()) * (1 - claims.says_more),
            "log_presence": there,
            "cosine": COSINE_SCALE * (whole - EVEN_COSINE),
            "best_region": COSINE_SCALE * (parts.masked_fill(~scene.seen, -1).amax(1, keepdim=True) - whole),
            "photo_hubness": COSINE_SCALE * (scene.whole - usual_photo) @ usual_text[:, None],
            "text_hubness": COSINE_SCALE * (claims.sentence - usual_text) @ usual_photo[:, None],
            "bias": torch.ones_like(whole),
        }
        odds = (self.weights(claims) * torch.cat([terms[name] for name in self.START], 1)).sum(1, keepdim=True)
        odds = odds + self.reach(claims) * joint
        # The log-odds of sigmoid(odds) × exp(rest), which are exactly `odds` where nothing else is claimed.
        doubt = (1 - rest.exp()).clamp(min=1e-12).log()
        return rest - torch.logaddexp(-odds, doubt)

    def amend(self, logits: torch.Tensor, pair: Pair, model: nn.Module) -> torch.Tensor:
        if pair.found is None:
            return logits
        # Search reads only ITM's logit for a match, so the other is held at 0.
        joint = logits[:, -1:].float()
        with without_autocast(logits):
            odds = joint.lerp(self(pair.found, (joint / JOINT_RANGE).tanh()), pair.found.scene.has_looks)
        return functional.pad(odds.to(logits.dtype), (logits.shape[1] - 1, 0))


class Naming(GroundedScore):
    """A masked word is likelier where the dual encoder sees it, in the whole photo or in the sentence's first thing."""

    name, tasks = "naming", ("pretrain", "vcr-pretrain")

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.gates = nn.Linear(config.hidden_size, 3)

    def amend_words(
        self, logits: torch.Tensor, states: torch.Tensor, rows: torch.Tensor, pair: Pair, model: nn.Module
    ) -> torch.Tensor:
        if pair.found is None or not pair.found.scene.has_looks.any():
            return logits
        words, claims = _grounding(model).vocabulary, pair.found.claims
        blind = pair.found._replace(claims=claims._replace(sentence=0 * claims.sentence))  # as in training
        wanted = _wanted_look(self.gates(states), _looks(blind, model)[rows])
        fits = functional.pad(wanted @ words.vectors[1:].float().T, (1, 0))
        return logits + fits[:, words.rows_of(torch.arange(logits.shape[1], device=rows.device)).clamp(min=0)]


def _wanted_look(gates: torch.Tensor, looks: torch.Tensor) -> torch.Tensor:
    """Its product with a word's vector is a logit."""
    return COSINE_SCALE * ((gates.float()[..., None] + 0.1) * looks).sum(1)


def _looks(found: Found, model: nn.Module) -> torch.Tensor:
    """B,3,D, less the mean photo: the whole photo, the first thing that the text names, and what fits the text best."""
    scene, grounding = found.scene, _grounding(model)
    fitting = (2 * COSINE_SCALE * sentence_cosines(found)[0]).masked_fill(~scene.seen, -1e4).softmax(1)
    is_known = found.claims.names.amax(2)
    first = ((is_known.cumsum(1) == 1) * is_known)[:, None] @ found.shares
    first = first + (1 - first.sum(2, keepdim=True)) * fitting[:, None]
    looks = torch.cat([scene.whole[:, None], torch.cat([first, fitting[:, None]], 1) @ scene.looks], 1)
    return (functional.normalize(looks, dim=2) - grounding.perception.centres[0].float()) * scene.has_looks[..., None]


def _asked_odds(found: Found, model: nn.Module) -> torch.Tensor:
    """B,1: the log-odds that the first thing is there, for one who points at it or asks about it.

    "Wolf" has a high cosine with any dog. So a noun with no class must lead the other words in a region.
    """
    claims, scene, odds = found.claims, found.scene, odds_of(found.presence[:, :1]) + ASKED_ODDS
    is_nameless = (1 - claims.names[:, :1].amax(2)) * scene.has_looks
    if not torch.compiler.is_compiling() and not is_nameless.any():
        return odds
    words = _grounding(model).vocabulary.vectors[1:].float()
    noun = claims.sentence.lerp(claims.vectors[:, 0], claims.is_thing[:, :1])
    fits = (scene.looks * noun[:, None]).sum(2).masked_fill(~scene.seen, -1)
    best = functional.pad(fits, (0, NAMED_REGIONS), value=-1).topk(NAMED_REGIONS)
    looks = (best.indices[..., None] == torch.arange(fits.shape[1], device=fits.device)).float() @ scene.looks
    usual = (COSINE_SCALE * looks @ words.T).logsumexp(2) - math.log(len(words))
    lead = (COSINE_SCALE * best.values - usual).amax(1, keepdim=True)
    return odds.lerp((lead - EVEN_LEAD).clamp(-LOWEST_ODDS, LOWEST_ODDS), is_nameless)


class Pointing(GroundedScore):
    """The largest logit is the log-odds that the phrase's thing is there at all. Others that fit come close."""

    name, tasks = "pointing", ("referring",)

    def amend(self, logits: torch.Tensor, pair: Pair, model: nn.Module) -> torch.Tensor:
        if (found := pair.found) is None:
            return logits
        claims, scene = found.claims, found.scene
        with without_autocast(logits):
            cosines = COSINE_SCALE * sentence_cosines(found)[0]
            # "Dogs" means all of them, and "the dog on the left" one.
            is_plain = ((1 - claims.says_more) * claims.names_one_thing * scene.has_looks)[..., None]
            chosen = logits.float() + POINTING_WEIGHT * cosines[:, None]
            chosen = chosen.masked_fill(~scene.seen[:, None], -1e4).log_softmax(2)
            each = (found.members[:, :1] + TINY).log()
            is_best = (both := chosen + 3 * each) == both.amax(2, keepdim=True)
            scores = chosen.lerp(torch.where(is_best, each.amax(2, keepdim=True) + 0.1, each), is_plain)
            # With no noun, as in "far left", a thing is taken for granted. But a rare word may be a missed noun.
            is_granted = 1 - claims.is_thing[:, :1]
            if (ids := pair.text.input_ids) is not None:
                is_piece = (_grounding(model).vocabulary.rows_of(ids) == PIECE) & pair.text.real()
                is_granted = is_granted * (1 - is_piece.float().amax(1, keepdim=True) * scene.has_looks)
            there = _asked_odds(found, model).lerp(cosines.new_tensor(3.0), is_granted)
            return (scores - scores.amax(2, keepdim=True) + there[..., None]).to(logits.dtype)


class Answering(GroundedScore):
    """A short path to the head from the words, the classes and the counts, which learns far sooner than the encoder.

    Also, an answer is likelier where the dual encoder sees it. The question decides where to look, and how much.
    """

    name, tasks = "answering", ("vqa",)
    LEADING_WORDS, FACTS = 2, 3 * (COUNTS + 3) + 2

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        size, classes = config.hidden_size, len(config.entries["aligned"]["classes"]) - 1
        self.question, self.gate = nn.Linear((1 + self.LEADING_WORDS) * size, size), nn.Linear(size, 2 * size)
        self.scene, self.facts = nn.Linear(3 * classes, 2 * size), nn.Linear(self.FACTS, 2 * size)
        self.hidden, self.output = nn.Linear(size, 2 * size), nn.Linear(2 * size, size)
        self.gates = nn.Linear(size, 3)

    def summarise(self, pair: Pair) -> Pair:
        if (found := pair.found) is None:
            return pair
        assert pair.words is not None and pair.words.word_vectors is not None
        dtype, words = next(self.parameters()).dtype, pair.words.word_vectors
        words = functional.layer_norm(words, words.shape[2:]) * pair.words.real[..., None]
        leading = functional.pad(words, (0, 0, 0, self.LEADING_WORDS))[:, 1 : 1 + self.LEADING_WORDS]
        bag = words.sum(1) / found.claims.length.sqrt()
        question = self.question(torch.cat([bag, leading.flatten(1)], 1).to(dtype))
        sure = found.scene.classes**4
        areas = 4 * found.scene.places[..., 2:3] * found.scene.places[..., 3:4]
        classes = torch.cat([sure.amax(1), sure.sum(1).log1p(), ((sure * areas).sum(1) + TINY).sqrt()], 1)
        seen = self.scene(4 * classes.to(dtype)) + self.facts(4 * self._facts(found).to(dtype))
        path = self.output(functional.gelu(self.hidden(question) + seen) * (1 + self.gate(question)))
        return pair._replace(pooled=pair.pooled + path)

    def amend(self, logits: torch.Tensor, pair: Pair, model: nn.Module) -> torch.Tensor:
        if (found := pair.found) is None or pair.pooled is None:
            return logits
        with without_autocast(logits):
            gates = self.gates(pair.pooled.to(next(self.parameters()).dtype))
            answers = AnswerVectors.on(model).vectors.float()
            scores = logits.float() + _wanted_look(gates, _looks(found, model)) @ (answers - answers.mean(0)).T
            return self._by_presence(scores, found, model).to(logits.dtype)

    @staticmethod
    def _by_presence(logits: torch.Tensor, found: Found, model: nn.Module) -> torch.Tensor:
        """Where a question asks only whether a thing is there, or how many there are, what is seen decides.

        People mostly ask about what is there, so from their questions the head learns to say yes to "a window".
        """
        claims, answers = found.claims, cast(UniterConfig, model.config).labels
        is_plain = (1 - claims.says_more) * claims.names_one_thing * claims.counts[:, 0, 1:].amin(1, keepdim=True)
        decides = is_plain * found.scene.has_looks > 0.5
        if not torch.compiler.is_compiling() and not decides.any():
            return logits
        there, decided = _asked_odds(found, model), logits
        for denial, others in (("no", ("yes",)), ("0", tuple(map(str, range(1, COUNTS))))):
            if denial in answers and not set(others).isdisjoint(answers):
                denies = torch.tensor([one == denial for one in answers], device=logits.device)
                affirms = torch.tensor([one in others for one in answers], device=logits.device)
                best, best_other = (logits.masked_fill(~own, -1e4).amax(1, True) for own in (denies | affirms, affirms))
                decided = torch.where(affirms, logits + best - best_other + there.clamp(max=0), decided)
                decided = torch.where(denies, best - there.clamp(min=0), decided)
        return torch.where(decides, decided, logits)

    @staticmethod
    def _facts(found: Found) -> torch.Tensor:
        """Of the first, the second and the last thing. What is learnt from boxes alone so holds for any noun."""
        claims, has_looks = found.claims, found.scene.has_looks
        is_told = claims.is_thing * torch.maximum(claims.names.amax(2), has_looks)
        measures = [odds_of(found.presence) / 4, 1 - claims.exact, claims.has_place * (2 * found.placed - 1)]
        own = torch.cat([found.counts, torch.stack(measures, 2)], 2) * is_told[..., None]
        is_last = claims.is_thing * (1 - functional.pad(claims.is_thing[:, 1:], (0, 1)))
        fit = has_looks * fit_of(sentence_cosines(found)[1]) / 2
        return torch.cat([own[:, 0], own[:, 1], (own * is_last[..., None]).sum(1), fit, has_looks / 4], 1)
