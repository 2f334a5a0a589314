"""The starter's additions to its heads: the say of the sentence's claims and of the dual encoder in their logits."""

import torch
from torch import nn
from torch.nn import functional

from .addition import Addition, Pair
from .aligned_scores import COSINE_SCALE, EVEN_COSINE, REGION_SHARE, AnswerVectors
from .configuration_uniter import MATCHING_TASKS, UniterConfig
from .evidence import TINY
from .grounding import Found, Grounding, inside, odds_of
from .layers import without_autocast
from .reading import Claims

# Part of the checkpoint format.
JOINT_RANGE = 4.0
SHORT = 10  # tokens. The dual encoder's cosines are lower for a shorter text, however true it is
LEAST_TRUTH = 1e-3  # of one claim, so that photos which all fail it still have an order
POINTING_WEIGHT, ASKED_ODDS = 0.55, 2.3  # someone who points at a thing expects it more than someone who searches


class GroundedScore(Addition):
    entry = "grounding"
    is_frozen = False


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
        return kind @ (kind.new_tensor(list(self.START.values())) + self.changes.float()).T

    def reach(self, claims: Claims) -> torch.Tensor:
        """B,1: the most that the Transformer adds to the log-odds. A search runs it only where that can matter."""
        return JOINT_RANGE * ((0.1 + self.joint.float()) * claims.says_more + 10 * self.joint_always.float())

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
        grounding = Grounding.on(model.get_submodule("uniter"))
        words = grounding.vocabulary
        blind = pair.found._replace(
            claims=pair.found.claims._replace(sentence=0 * pair.found.claims.sentence)
        )  # as in training
        wanted = (self.gates(states).float()[..., None] + 0.1) * _looks(blind, grounding)[rows]
        fits = functional.pad(COSINE_SCALE * wanted.sum(1) @ words.vectors[1:].float().T, (1, 0))
        return logits + fits[:, words.rows_of(torch.arange(logits.shape[1], device=rows.device)).clamp(min=0)]


def _looks(found: Found, grounding: Grounding) -> torch.Tensor:
    """B,3,D, less the mean photo: the whole photo, the first thing that the text names, and what fits the text best."""
    scene = found.scene
    fitting = (2 * COSINE_SCALE * sentence_cosines(found)[0]).masked_fill(~scene.seen, -1e4).softmax(1)
    is_known = found.claims.names.amax(2)
    first = ((is_known.cumsum(1) == 1) * is_known)[:, None] @ found.shares
    first = first + (1 - first.sum(2, keepdim=True)) * fitting[:, None]
    looks = torch.cat([scene.whole[:, None], torch.cat([first, fitting[:, None]], 1) @ scene.looks], 1)
    return (functional.normalize(looks, dim=2) - grounding.perception.centres[0].float()) * scene.has_looks[..., None]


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
            is_plain = (1 - claims.says_more) * claims.is_thing[:, :1] * (1 - claims.is_thing[:, 1:2])
            is_plain = (is_plain * (1 - claims.has_place[:, :1]) * scene.has_looks)[..., None]
            chosen = logits.float() + POINTING_WEIGHT * cosines[:, None]
            chosen = chosen.masked_fill(~scene.seen[:, None], -1e4).log_softmax(2)
            each = (found.members[:, :1] + TINY).log()
            is_best = (both := chosen + 3 * each) == both.amax(2, keepdim=True)
            scores = chosen.lerp(torch.where(is_best, each.amax(2, keepdim=True) + 0.1, each), is_plain)
            there = (odds_of(found.presence[:, :1]) + ASKED_ODDS).lerp(
                cosines.new_tensor(3.0), 1 - claims.is_thing[:, :1]
            )
            return (scores - scores.amax(2, keepdim=True) + there[..., None]).to(logits.dtype)


class Answering(GroundedScore):
    """An answer is likelier where the dual encoder sees it. The question decides where to look, and how much."""

    name, tasks = "answering", ("vqa",)

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.gates = nn.Linear(config.hidden_size, 3)

    def amend(self, logits: torch.Tensor, pair: Pair, model: nn.Module) -> torch.Tensor:
        if pair.found is None or pair.pooled is None:
            return logits
        with without_autocast(logits):
            looks = _looks(pair.found, Grounding.on(model.get_submodule("uniter")))
            wanted = ((self.gates(pair.pooled).float()[..., None] + 0.1) * looks).sum(1)
            answers = AnswerVectors.on(model).vectors.float()
            return logits + (COSINE_SCALE * wanted @ (answers - answers.mean(0)).T).to(logits.dtype)
