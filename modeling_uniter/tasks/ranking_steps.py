"""The starter's part in the ranking: the steps that `ranking.Query` takes, and what an index keeps of a photo."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from ..model.additions import Pair
from ..model.grounding import Grounding, Scene, Truth, inside
from ..model.packing import Embedded, PhotoInputs, TextInputs, tokens_of
from ..model.reading import ACROSS, RELATIONS, UPRIGHT, Claims
from ..model.shared_space import COSINE_SCALE, EVEN_COSINE
from ..processing.regions import Regions, pad_regions
from .ranking import KEPT_CLASSES, Arrays
from .running import Network

Tensors = dict[str, torch.Tensor]

PHOTO_INPUTS = ("region_features", "region_positions", "region_mask", "region_classes")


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
    inputs = ("input_ids", "text_features")

    def forward(self, **given: torch.Tensor) -> Tensors:
        """Beside the claims and the embedded words, the terms of `Truth` that need only a photo's own vector."""
        text, truth = TextInputs.of(given), Truth.on(self.model)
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
            "linear": COSINE_SCALE * linear,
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


class TorchSteps:
    def __init__(self, model: Network) -> None:
        self.model = model

    @torch.no_grad()
    def __call__(self, name: str, arrays: Arrays) -> Arrays:
        step = STEPS[name](self.model)
        given = {name: torch.as_tensor(arrays[name], device=self.model.device) for name in step.inputs}
        return {name: values.cpu().numpy() for name, values in step(**given).items()}


def has_steps(model: nn.Module) -> bool:
    """An export has only its one graph."""
    return Truth.is_on(model)


def photo_arrays(photos: Sequence[Regions]) -> Arrays:
    return {name: values.numpy() for name, values in pad_regions(photos, classes=True).items()}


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
