"""A PyTorch module as a graph for `cached_graph`, with its products in 8 bits."""

import ctypes
import gc
import logging
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import nn
from torch.nn import functional
from torch.random import fork_rng
from transformers import AttentionInterface

from .graphs import GRAPH, Graph, Unfit

Inputs = Mapping[str, torch.Tensor]
Axes = Mapping[str, Sequence[int]]
Range = tuple[float, float]

OPSET, LEVELS = 21, 127
SAMPLE_PHOTOS = {
    "sklearn": ("datasets/images/china.jpg", "datasets/images/flower.jpg"),
    "matplotlib": ("mpl-data/sample_data/grace_hopper.jpg",),
}
CONTAINERS = {"FeatureListNet", "Sequential", "Identity"}
PLAIN_RESNET = {"Bottleneck", "Conv2d", "MaxPool2d", "ReLU"}  # of which `Int8Bottleneck` does all
EARLY_RANGE = 0.7  # of the peak. In a ResNet's first stage, finer steps gain more than clipping loses
# Traced step by step in every layer, this would make exporting far slower.
INT8_LINEAR = f"""
<domain: "uniter", opset_import: ["": {OPSET}, "com.microsoft": 1]>
Int8Linear (states, smoothing, weight, weight_steps, bias) => (outputs) {{
    last = Constant <value = int64[1] {{-1}}> ()
    levels = Constant <value = float {{{LEVELS}}}> ()
    tiny = Constant <value = float {{1e-12}}> ()
    one = Constant <value = float {{1}}> ()
    middle = Constant <value = uint8 {{128}}> ()
    rows = Flatten <axis = -1> (states)
    smoothed = Mul (rows, smoothing)
    sizes = Abs (smoothed)
    peaks = ReduceMax (sizes, last)
    exact_steps = Div (peaks, levels)
    steps = Add (exact_steps, tiny)
    listed_steps = Reshape (steps, last)
    count = Shape (listed_steps)
    middles = Expand (middle, count)
    rounded = QuantizeLinear <axis = 0> (smoothed, listed_steps, middles)
    sums = com.microsoft.MatMulIntegerToFloat (rounded, weight, one, weight_steps, middle)
    products = Mul (sums, steps)
    output_rows = Add (products, bias)
    leading = Shape <end = -1> (states)
    shape = Concat <axis = 0> (leading, last)
    outputs = Reshape (output_rows, shape)
}}"""


def sample_photos() -> tuple[list[Image.Image], list[Image.Image]]:
    """Photos to calibrate on, and other views of them to check with. They come with packages that we require."""
    photos = []
    for package, files in SAMPLE_PHOTOS.items():
        if (found := find_spec(package)) is None:
            raise ImportError(f"it is calibrated on photos that come with {package}")
        photos += [Image.open(Path(str(found.origin)).parent / file).convert("RGB") for file in files]
    corners = [ImageOps.mirror(one.crop((one.width // 4, one.height // 3, *one.size))) for one in photos]
    return photos + corners, [one.crop((one.width // 8, 0, one.width, one.height * 9 // 10)) for one in photos]


def release_memory() -> None:
    """glibc would keep the hundreds of megabytes that loading took."""
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", id)(0)


@contextmanager
def undisturbed() -> Iterator[None]:
    """The same graph whatever the caller's modes and threads, and no trace in its random numbers."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(threads)
        gc.collect()
        release_memory()


@contextmanager
def quiet_exporter() -> Iterator[None]:
    """It warns of its own internals, which a user can do nothing about."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(earlier)


def export(
    module: nn.Module, inputs: Inputs, folder: Path, free: Axes | None = None, outputs: Sequence[str] | None = None
) -> Graph:
    """Write `module(**inputs)`. The `free` axes of an input may take any size, and must be longer than 1 here."""
    shapes = {name: dict.fromkeys((free or {}).get(name, ()), torch.export.Dim.DYNAMIC) for name in inputs}
    try:
        with quiet_exporter():
            program = torch.onnx.export(
                module.eval(),
                kwargs=dict(inputs),
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=shapes,
                opset_version=OPSET,
                optimize=False,  # ONNX Runtime does so, and far sooner
                verbose=False,
            )
            assert program is not None
            for node in program.model.graph.all_nodes():
                node.metadata_props.clear()  # stack traces, which would be most of the file
            linear = import_module("onnxscript").ir.from_proto(import_module("onnx.parser").parse_function(INT8_LINEAR))
            program.model.functions[linear.identifier()] = linear
            program.model.opset_imports.update({"com.microsoft": 1, "uniter": 1})
            program.save(folder / GRAPH, external_data=True)
        return Graph(folder, torch.get_num_threads)
    except (OSError, MemoryError, ImportError):
        raise
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise Unfit(f"it does not export ({reason})") from error


def run_graph(graph: Graph, inputs: Inputs) -> torch.Tensor:
    return torch.from_numpy(graph({name: value.contiguous().numpy() for name, value in inputs.items()})[0])


def _node(
    name: str, inputs: Sequence[torch.Tensor], dtype: torch.dtype, shape: Sequence[int], **attrs: Any
) -> torch.Tensor:
    version = 1 if "::" in name else OPSET
    return torch.onnx.ops.symbolic(name, inputs, attrs, dtype=dtype, shape=shape, version=version)


def _attention(
    _: nn.Module, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *args: object, **options: float
) -> tuple[torch.Tensor, None]:
    """As one node, for inputs without padding."""
    batch, heads, length, width = queries.shape
    inputs = [states.transpose(1, 2).flatten(2) for states in (queries, keys, values)]
    name, shape = "com.microsoft::MultiHeadAttention", (batch, length, heads * width)
    return _node(name, inputs, torch.float32, shape, num_heads=heads, scale=options["scaling"]), None


def fuse_attention(model: Any) -> None:
    AttentionInterface.register("uniter_graph", _attention)
    model.config._attn_implementation = "uniter_graph"


def rounded_weights(
    weights: torch.Tensor, least_step: torch.Tensor | float = 1e-12
) -> tuple[torch.Tensor, torch.Tensor]:
    """N,K... as int8, and the step of each of the N outputs.

    Without VNNI, the products of neighbours along axis 1 are added in 16 bits, which saturate. So each such pair's sum
    must fit in a byte too. That costs half a bit, and one graph then serves every processor.
    """
    rows = weights.movedim(1, -1).flatten(1)
    pairs = functional.pad(rows, (0, rows.shape[1] % 2)).unflatten(1, (-1, 2)).sum(2)
    steps = (torch.cat([rows, pairs], 1).abs().amax(1) / LEVELS).clamp(min=least_step)
    return (weights / steps.view(-1, *[1] * (weights.ndim - 1))).round().to(torch.int8).contiguous(), steps


class Int8Linear(nn.Module):
    """Each row of the input has a step of its own, so none depends on another.

    A few of the input's channels are huge. Half of each one's size is first moved into the weights (SmoothQuant).
    """

    def __init__(self, layer: nn.Linear, peaks: torch.Tensor) -> None:
        super().__init__()
        peaks = peaks.clamp(min=float(peaks.mean()) + 1e-6)  # what is quiet on the samples need not be on other inputs
        smoothing = (layer.weight.abs().amax(0) / peaks + 1e-12).sqrt()
        weight, steps = rounded_weights(layer.weight / smoothing)
        self.smoothing, self.weight, self.steps = map(nn.Buffer, (smoothing, weight.T.contiguous(), steps))
        self.bias = nn.Buffer(torch.zeros_like(steps) if layer.bias is None else layer.bias.detach())

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        inputs = [states, self.smoothing, self.weight, self.steps, self.bias]
        return _node("uniter::Int8Linear", inputs, torch.float32, (*states.shape[:-1], len(self.steps)))


class Int8Conv(nn.Module):
    """Bytes in and out, each spread over a fixed range. An output range that starts at 0 is the ReLU."""

    def __init__(self, conv: nn.Conv2d, given: Range, made: Range) -> None:
        super().__init__()
        assert conv.bias is not None
        self.given_step, self.given_zero = _spread(given)
        self.step, self.zero = _spread(made)
        weight, steps = rounded_weights(conv.weight, conv.bias.abs() / self.given_step / 2**30 + 1e-12)
        bias = (conv.bias / self.given_step / steps).round().int()
        self.weight, self.steps, self.bias = map(nn.Buffer, (weight, steps, bias))
        self.weight_zero = nn.Buffer(torch.tensor(0, dtype=torch.int8))
        self.strides = conv.stride
        self.layout = {"pads": conv.padding * 2, "dilations": conv.dilation, "group": conv.groups}

    def forward(self, levels: torch.Tensor) -> torch.Tensor:
        sides = [(side - 1) // stride + 1 for side, stride in zip(levels.shape[2:], self.strides, strict=True)]
        weights = [self.weight, self.steps, self.weight_zero]
        inputs = [levels, self.given_step, self.given_zero, *weights, self.step, self.zero, self.bias]
        shape = (levels.shape[0], len(self.weight), *sides)
        return _node("QLinearConv", inputs, torch.uint8, shape, strides=self.strides, **self.layout)


def _spread(span: Range) -> tuple[torch.Tensor, torch.Tensor]:
    low, high = min(span[0], 0), max(span[1], 1e-6)
    step = (high - low) / 255
    return nn.Buffer(torch.tensor(step)), nn.Buffer(torch.tensor(round(-low / step), dtype=torch.uint8))


class Int8Bottleneck(nn.Module):
    """A block of timm's ResNet whose norms are folded. The first takes floats, and the last gives them."""

    def __init__(self, block: Any, given: Range, ranges: Mapping[nn.Module, Range], is_first: bool, is_last: bool):
        super().__init__()
        first, second = (0, ranges[block.conv1][1]), (0, ranges[block.conv2][1])
        shortcut, branch = ranges[block.downsample] if block.downsample else given, ranges[block.conv3]
        # What is lower than the other term is high, the ReLU of their sum removes anyway.
        branch = max(branch[0], -shortcut[1]), branch[1]
        self.branch: Any = nn.Sequential(
            Int8Conv(block.conv1, given, first),
            Int8Conv(block.conv2, first, second),
            Int8Conv(block.conv3, second, branch),
        )
        shortcut = max(shortcut[0], -branch[1]), shortcut[1]
        self.shortcut = Int8Conv(block.downsample[0], given, shortcut) if block.downsample else None
        self.step, self.zero = _spread(ranges[block])
        self.is_first, self.is_last = is_first, is_last

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        entry, end = self.branch[0], self.branch[-1]
        if self.is_first:
            states = _node("QuantizeLinear", [states, entry.given_step, entry.given_zero], torch.uint8, states.shape)
        kept = [states, entry.given_step, entry.given_zero]
        if self.shortcut:
            kept = [self.shortcut(states), self.shortcut.step, self.shortcut.zero]
        terms = [self.branch(states), end.step, end.zero, *kept, self.step, self.zero]
        states = _node("com.microsoft::QLinearAdd", terms, torch.uint8, terms[0].shape)
        if self.is_last:
            return _node("DequantizeLinear", [states, self.step, self.zero], torch.float32, states.shape)
        return states


def quantise(
    parts: Iterable[nn.Module],
    calibrate: Callable[[], object],
    spared: Collection[nn.Module] = (),
    resnet: Any = None,
) -> None:
    """Put the linear layers of `parts`, and a ResNet's blocks, into 8 bits. They can then only be exported.

    Args:
        calibrate: Runs the model on sample inputs.
        spared: Linear layers that stay in float32.
        resnet: One of timm's. Its stem stays in float32: rounding that alone does as much harm as all the rest.
    """
    if resnet and {type(module).__name__ for module in resnet.modules()} - CONTAINERS != PLAIN_RESNET:
        raise Unfit("its backbone is no plain ResNet of timm's")
    layers = {layer: (part, name) for part in parts for name, layer in part.named_modules() if type(layer) is nn.Linear}
    peaks, ranges = dict[nn.Linear, torch.Tensor](), dict[nn.Module, Range]()

    def note_peaks(layer: nn.Linear, inputs: tuple[torch.Tensor], _: object) -> None:
        seen = inputs[0].abs().flatten(0, -2).amax(0)
        peaks[layer] = seen.maximum(peaks.get(layer, seen))

    def note_range(module: nn.Module, _: object, output: torch.Tensor) -> None:
        low, high = ranges.get(module, (0, 0))
        ranges[module] = min(low, float(output.amin())), max(high, float(output.amax()))

    hooks = [layer.register_forward_hook(note_peaks) for layer in layers if layer not in spared]
    if resnet:
        hooks += [module.register_forward_hook(note_range) for module in resnet.modules() if module is not resnet]
    calibrate()
    for hook in hooks:
        hook.remove()
    for layer, seen in peaks.items():
        part, name = layers[layer]
        part.set_submodule(name, Int8Linear(layer, seen))
    if resnet:
        for module in ranges.keys() & {resnet.maxpool, *resnet.layer1.modules()}:
            ranges[module] = EARLY_RANGE * ranges[module][0], EARLY_RANGE * ranges[module][1]
        blocks = {name: block for name, block in resnet.named_modules() if hasattr(block, "conv3")}
        given = ranges[resnet.maxpool]
        for place, (name, block) in enumerate(blocks.items()):
            resnet.set_submodule(name, Int8Bottleneck(block, given, ranges, place == 0, place == len(blocks) - 1))
            given = ranges[block]
