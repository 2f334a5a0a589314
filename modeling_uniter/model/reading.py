"""Reading what a sentence claims: which things it names, how many of each, and where. No photo takes part in this."""

from typing import NamedTuple, Self

import torch
from torch import nn
from torch.nn import functional

from .additions import Part
from .configuration_uniter import UniterConfig
from .modeling_uniter import UniterEncoder
from .packing import Embedded, TextInputs, tokens_of

# Part of the checkpoint format.
THINGS = 6  # the first so many of a sentence are read
COUNTS = 12  # none to ten, and more
ACROSS, UPRIGHT = (None, "left", "right", "middle"), (None, "top", "bottom")
RELATIONS = (None, "left", "right", "top", "bottom", "more", "or")
POINTER_SIZE = 32
SIZES = {"starts": 1, "goes_on": 1, "exact": 1, "says_more": 1, "counts": COUNTS}
SIZES |= {"across": len(ACROSS), "upright": len(UPRIGHT), "relation": len(RELATIONS)}
SIZES |= {"asks": POINTER_SIZE, "answers": POINTER_SIZE}
PIECE, PLURAL = -1, -2  # in place of a token's row of vectors, which is 0 where it has none
SPELT_ALIKE = 0.75  # the cosine at which a word is the name of a class that the reader never learnt
DOUBT = 0.05


class Claims(NamedTuple):
    """Of the B,M things that B sentences name, in their order. The last slots may hold none."""

    is_thing: torch.Tensor
    tokens: torch.Tensor  # B,M,T with ones at its noun
    names: torch.Tensor  # B,M,C: the detector's classes that it may be of, without the background
    exact: torch.Tensor  # it is any thing of those classes, as "dog" is and "puppy" is not
    vectors: torch.Tensor  # B,M,D: its noun in the dual encoder's space
    counts: torch.Tensor  # B,M,COUNTS: whether there may be so many
    across: torch.Tensor  # B,M,len(ACROSS)
    upright: torch.Tensor  # B,M,len(UPRIGHT)
    relation: torch.Tensor  # B,M,len(RELATIONS)
    other: torch.Tensor  # B,M,M: which thing the relation is to
    says_more: torch.Tensor  # B,1: the sentence says more than all this
    sentence: torch.Tensor  # B,D: the dual encoder's vector of it, or zeros
    length: torch.Tensor  # B,1: its tokens
    word_vectors: torch.Tensor  # B,T,D: of each token, or zeros

    @property
    def is_wanted(self) -> torch.Tensor:
        return self.is_thing * (1 - self.counts[..., 0])

    @property
    def has_place(self) -> torch.Tensor:
        return 1 - self.across[..., 0] * self.upright[..., 0] * (1 - self.relation[..., 1:5].sum(2))

    @property
    def names_one_thing(self) -> torch.Tensor:
        """B,1: just one, and no place for it."""
        return self.is_thing[:, :1] * (1 - self.is_thing[:, 1:2]) * (1 - self.has_place[:, :1])

    def repeated(self, times: int) -> "Claims":
        """One sentence's, for so many photos."""
        return Claims(*(values.expand(times, *values.shape[1:]) for values in self))


class Vocabulary(Part):
    """The dual encoder's vectors of common words and of the detector's classes, so that its text tower need not run."""

    rows: torch.Tensor
    vectors: torch.Tensor

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        entry = config.entries["grounding"]
        self.register_buffer("rows", torch.zeros(entry["tokens"], dtype=torch.long))
        self.register_buffer("vectors", torch.zeros(entry["words"] + 1, config.region_feature_size))

    def rows_of(self, ids: torch.Tensor) -> torch.Tensor:
        return self.rows[ids.clamp(max=len(self.rows) - 1)] * (ids < len(self.rows))


class Classes(Part):
    """What is known of each of the detector's classes. For another detector, only these change."""

    TRAITS = 4
    vectors: torch.Tensor  # of its name, by the dual encoder
    middles: torch.Tensor  # the mean of those of its commonest kinds, such as "man" and "woman"
    spellings: torch.Tensor  # its name, by the word table
    is_new: torch.Tensor  # the reader never learnt it, and goes by its spelling

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        count = len(config.entries["aligned"]["classes"]) - 1
        self.register_buffer("vectors", torch.zeros(count, config.region_feature_size))
        self.register_buffer("middles", torch.zeros(count, config.region_feature_size))
        self.register_buffer("spellings", torch.zeros(count, config.hidden_size))
        self.register_buffer("is_new", torch.zeros(count))
        self.readings = nn.Parameter(torch.zeros(count, config.hidden_size + 1))  # a layer on the reader's states
        self.traits = nn.Parameter(torch.zeros(count, self.TRAITS))  # such as how often the detector misses it


class Reader(nn.Module):
    """Layers like the encoder's, on the words alone. Being apart from it, they are not unlearnt in fine-tuning."""

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.encoder = UniterEncoder(config)
        self.output = nn.Linear(config.hidden_size, sum(SIZES.values()))
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """It has no dropout in either mode."""
        return super().train(False)

    def forward(self, words: torch.Tensor, real: torch.Tensor, classes: Classes) -> dict[str, torch.Tensor]:
        """Each token's logits, from the word table's B,T,H vectors."""
        positions = self.position_embeddings(tokens_of((real.long().cumsum(1) - 1).clamp(min=0), real))
        states = self.encoder.states_of(Embedded(self.LayerNorm(tokens_of(words, real) + positions), real))
        logits = dict(zip(SIZES, self.output(states).float().split(list(SIZES.values()), 2), strict=True))
        names = functional.linear(states, classes.readings[:, :-1], classes.readings[:, -1])
        return logits | {"names": names.float()}


def claims_of(
    logits: dict[str, torch.Tensor], words: torch.Tensor, text: TextInputs, vocabulary: Vocabulary, classes: Classes
) -> Claims:
    real = text.real()
    places = torch.arange(real.shape[1], device=real.device)
    starts = (logits["starts"][..., 0] > 0) & real & (places > 0)
    order = functional.pad(starts * (real.shape[1] - places), (0, THINGS)).topk(THINGS).values
    if not torch.compiler.is_compiling():  # slots that no sentence fills would only cost time
        order = order[:, : max(int((order > 0).sum(1).max()), 2)]
    is_thing, first = (order > 0).float(), real.shape[1] - order
    breaks = (starts | (logits["goes_on"][..., 0] <= 0) | ~real).long().cumsum(1)
    its_breaks = ((places == first[..., None]) * breaks[:, None]).sum(2, keepdim=True)
    tokens = ((places >= first[..., None]) & (breaks[:, None] == its_breaks)).float()
    read = {name: functional.normalize(tokens, p=1, dim=2) @ values for name, values in logits.items()}

    rows = torch.zeros_like(real, dtype=torch.long) if text.input_ids is None else vocabulary.rows_of(text.input_ids)
    is_whole = (rows > 0) & (functional.pad(rows[:, 1:], (0, 1)) != PIECE) & real
    word_vectors = vocabulary.vectors[rows * is_whole].float() * is_whole[..., None]
    stems = tokens * (rows != PLURAL)[:, None]
    vectors = functional.normalize(stems @ word_vectors, dim=2)
    sentence = 0 * word_vectors[:, 0] if text.text_features is None else text.text_features.float()
    is_rare = (stems * ~is_whole[:, None]).sum(2, keepdim=True) > 0  # the sentence is the nearest that has a vector
    vectors = torch.where(is_rare, sentence[:, None], vectors)

    spelt = functional.normalize(stems @ functional.layer_norm(words.float(), words.shape[2:]), dim=2)
    is_spelt = (spelt @ functional.normalize(classes.spellings.float()).T > SPELT_ALIKE) * classes.is_new.float()
    names = torch.maximum((read["names"] > 0) * (1 - classes.is_new.float()), is_spelt) * is_thing[..., None]
    exact = torch.maximum(_firm(read["exact"][..., 0].sigmoid()), is_spelt.amax(2)) * names.amax(2)
    vectors = vectors.lerp(functional.normalize(names @ classes.vectors.float(), dim=2), exact[..., None])

    others = is_thing[:, None] * (1 - torch.eye(order.shape[1], device=real.device))
    asks, answers = ((places == first[..., None]).float() @ logits[name] for name in ("asks", "answers"))
    other = (asks @ answers.mT).masked_fill(others == 0, -1e4).softmax(2) * others
    across, upright, relation = (_firm_shares(read[name]) for name in ("across", "upright", "relation"))
    related = relation[..., 1:] * other.sum(2, keepdim=True)  # none without another thing
    relation = torch.cat([1 - related.sum(2, keepdim=True), related], 2)
    either = relation[..., -1:]
    names = (names + either * (other @ names)).clamp(max=1)
    vectors = functional.normalize(vectors + either * (other @ vectors), dim=2)
    counts = _firm(read["counts"].sigmoid())
    # That a thing with no class is absent is never sure, so it alone makes no sentence true.
    is_telling = (is_thing * torch.maximum(1 - counts[..., 0], names.amax(2))).amax(1, keepdim=True)
    says_more = torch.maximum(_firm(logits["says_more"][:, 0].sigmoid()), 1 - is_telling)
    of_things = (is_thing, tokens, names, exact, vectors, counts, across, upright, relation, other)
    return Claims(*of_things, says_more, sentence, real.sum(1, keepdim=True).float(), word_vectors)


def _firm(shares: torch.Tensor) -> torch.Tensor:
    """What is nearly sure is sure, so that a claim which was not made has no say at all."""
    return ((shares - DOUBT) / (1 - 2 * DOUBT)).clamp(0, 1)


def _firm_shares(logits: torch.Tensor) -> torch.Tensor:
    return functional.normalize(_firm(logits.softmax(2)), p=1, dim=2)
