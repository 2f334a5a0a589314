"""The starter's part in the ranking: the steps that `ranking.Query` takes, and what an index keeps of a photo."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from ..model.additions import Pair
from ..model.grounding import Grounding, Scene, Truth, inside
from ..model.packing import Embedded, PhotoInputs, TextInputs, tokens_of
from ..model.reading import ACROSS, RELATIONS, UPRIGHT, Claims
from ..model.shared_space import COSINE_SCALE, EVEN_COSINE
from ..processing.graph_making import export, undisturbed
from ..processing.graphs import Unfit, cached_graph, runs_graphs
from ..processing.regions import Regions, pad_regions
from ..runtime.files import digest, weights_digest
from .ranking import KEPT_CLASSES, OF_EACH_THING, Arrays, Steps, code_digest, graph_steps
from .running import Network

Tensors = dict[str, torch.Tensor]

PHOTO_INPUTS = ("region_features", "region_positions", "region_mask", "region_classes")
FREE_AXES: dict[str, tuple[int, ...]] = dict.fromkeys([*OF_EACH_THING, "input_ids", "words", "word_vectors"], (1,))
FREE_AXES |= dict.fromkeys(["tokens", "other"], (1, 2)) | dict.fromkeys(PHOTO_INPUTS, (0, 1))


class Step(nn.Module):
    """It takes named tensors and gives some, so that it runs here or as a graph."""

    inputs: tuple[str, ...]

    def __init__(self, model: Network) -> None:
        super().__init__()
        self.model = model

    def found(self, given: Tensors) -> Pair:
        photo = PhotoInputs.of(given).map(lambda values: values.float() if values.is_floating_point() else values)
        assert photo.region_features is not None
        claims = Claims(*(given[name] for name in Claims._fields)).repeated(photo.region_features.shape[0])
        return Pair(TextInputs(), photo, found=Grounding.on(self.model.uniter).find(claims, photo))


class Read(Step):
    inputs = ("input_ids", "sentence")  # a graph's input takes the name of an output that it is passed on as

    def forward(self, **given: torch.Tensor) -> Tensors:
        """Beside the claims and the embedded words, the terms of `Truth` that need only a photo's own vector."""
        text, truth = TextInputs(input_ids=given["input_ids"], text_features=given["sentence"]), Truth.on(self.model)
        claims = Grounding.on(self.model.uniter).read(text, self.model.uniter)
        weights = dict(zip(truth.START, truth.weights(claims).split(1, 1), strict=True))
        usual_photo, usual_text = truth.centres.float()
        linear = weights["cosine"] * claims.sentence + weights["photo_hubness"] * usual_text
        offset = (
            weights["text_hubness"] * ((claims.sentence - usual_text) @ usual_photo) - weights["cosine"] * EVEN_COSINE
        )
        return claims._asdict() | {
            "words": self.model.uniter.embeddings(text).slots().float(),
            "reach": truth.reach(claims),
            "direction": COSINE_SCALE * linear,
            "offset": weights["bias"] + COSINE_SCALE * (offset - weights["photo_hubness"] * (usual_photo @ usual_text)),
            "presence_weights": torch.cat([weights["presence"] * (1 - claims.says_more), weights["log_presence"]], 1),
        }


class Bound(Step):
    inputs = (*Claims._fields, *PHOTO_INPUTS)

    def forward(self, **given: torch.Tensor) -> Tensors:
        found, truth = self.found(given).found, Truth.on(self.model)
        members = found.members * inside(found.claims, found.scene) * found.claims.is_wanted[..., None]
        members = members * (found.scene.confidence > 0)[:, None]
        return {"bound": truth(found, truth.reach(found.claims).sign())[:, 0], "members": members}


class Score(Step):
    inputs = (*Claims._fields, "words", *PHOTO_INPUTS)

    def forward(self, **given: torch.Tensor) -> Tensors:
        pair, encoder = self.found(given), self.model.uniter
        words = given["words"].expand(len(pair.found.members), -1, -1).to(self.model.dtype)
        real = torch.ones_like(words[..., 0], dtype=torch.bool)
        regions = encoder.embed(TextInputs(), pair.photo)[1]
        pair = encoder.join(pair._replace(words=Embedded(tokens_of(words, real), real), regions=regions))
        return {"score": self.model.logits_of(encoder.encode(pair.words, pair.regions, False), pair)[:, -1].float()}


STEPS: dict[str, type[Step]] = {"read": Read, "bound": Bound, "score": Score}


@torch.no_grad()
def torch_step(model: Network, name: str, arrays: Arrays) -> Arrays:
    step = STEPS[name](model)
    given = {name: torch.as_tensor(arrays[name], device=model.device) for name in step.inputs}
    return {name: values.cpu().numpy() for name, values in step(**given).items()}


def steps_of(model: Network, makes_graphs: bool = False) -> tuple[Steps, str | None]:
    """As graphs where these suit and are there, with their identity. Making them takes a minute."""
    on_torch = partial(torch_step, model)
    if not runs_graphs(str(model.device)) or model.dtype != torch.float32:
        return on_torch, None
    sizes = [model.config.num_attention_heads, model.config.hidden_act, model.config.layer_norm_eps]
    identity = digest(weights_digest(model.state_dict()), type(model).__name__, sizes, code_digest())
    for name in STEPS if makes_graphs else ():
        cached_graph((f"{name} step", identity), partial(_make_graph, model, name))
    return graph_steps(identity, on_torch), identity


@undisturbed()
def _make_graph(model: Network, name: str, folder: Path) -> None:
    """It is traced at some sizes, and checked at others."""
    torch.manual_seed(0)
    traced, checked = _sample(model, 7, 3, 5), _sample(model, 4, 1, 8)
    expected, step = torch_step(model, name, checked), STEPS[name](model)
    inputs = {name: torch.tensor(traced[name]) for name in step.inputs}
    found = export(step, inputs, folder, FREE_AXES, list(expected)).by_names(checked)
    if not all(np.allclose(found[part], expected[part], 1e-3, 1e-3) for part in expected if part not in OF_EACH_THING):
        raise Unfit("its graph gives other values")


def _sample(model: Network, tokens: int, photos: int, regions: int) -> Arrays:
    width, classes = model.config.region_feature_size, len(model.config.entries["aligned"]["classes"])
    ids, vector = torch.randint(model.config.vocab_size, (1, tokens)), functional.normalize(torch.randn(1, width))
    text = {"input_ids": ids.numpy(), "sentence": vector.numpy()}
    boxes, probs = (50 * torch.rand(regions, 4)).cumsum(1), (5 * torch.randn(regions, classes)).softmax(1)
    photo = Regions(torch.randn(regions, width), boxes, (200, 200), probs)
    return {**text, **torch_step(model, "read", text), **photo_arrays([photo] * photos)}


def has_steps(model: nn.Module) -> bool:
    """An export has only its one graph."""
    return Truth.is_on(model)


def photo_arrays(photos: Sequence[Regions]) -> Arrays:
    """As `RegionStore.model_inputs` gives them."""
    arrays = {name: values.numpy() for name, values in pad_regions(photos, classes=True).items()}
    return arrays | {name: arrays[name].astype(np.half) for name in ("region_features", "region_classes")}


@torch.no_grad()
def kept_things(model: Network, photo: PhotoInputs) -> torch.Tensor:
    """B,…: what `ranking.Things` takes."""
    grounding = Grounding.on(model.uniter)
    class_vectors = grounding.classes.vectors.float()
    scene = Scene.of(photo, len(class_vectors))
    suspicion = scene.classes.amax(1) + scene.classes.sum(1) / 100 + (scene.looks @ class_vectors.T).amax(1)
    classes = functional.pad(suspicion, (0, KEPT_CLASSES), value=-9).topk(KEPT_CLASSES).indices
    names = functional.one_hot(classes, len(class_vectors) + KEPT_CLASSES)[..., : len(class_vectors)].float()
    members, counts = grounding.perception.things(names, names.amax(2), names @ class_vectors, scene, grounding.classes)

    def placed(across: int, upright: int) -> torch.Tensor:
        chosen = zip((across, upright, 0), (ACROSS, UPRIGHT, RELATIONS), strict=True)
        shares = (torch.eye(len(kinds)).to(names)[kind].expand(*classes.shape, -1) for kind, kinds in chosen)
        empty = Claims(*[names] * len(Claims._fields))._replace(other=names.new_zeros(*classes.shape, KEPT_CLASSES))
        claims = empty._replace(**dict(zip(("across", "upright", "relation"), shares, strict=True)))
        return grounding.perception.placed(claims, scene, members)

    spots = [*(placed(side, 0) for side in range(1, len(ACROSS))), *(placed(0, end) for end in range(1, len(UPRIGHT)))]
    is_sure = (members >= members.amax(2, keepdim=True).clamp(max=0.5))[..., None]
    least, most = (
        torch.where(is_sure, sign * scene.places[:, None, :, :2], -np.inf).amax(2) * sign for sign in (-1, 1)
    )
    return torch.cat([classes[..., None], counts, torch.stack(spots, 2), least, most], 2).flatten(1)
