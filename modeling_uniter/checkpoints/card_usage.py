"""The snippet in a model card. It runs as it stands, so it draws its own photo."""

import json
import os
from pathlib import Path

from ..model.configuration_uniter import UniterConfig
from ..tasks.registry import get_task
from .hub_files import ADAPTER_CONFIG, is_export


def usage_section(folder: Path, name: str, config: UniterConfig, reads_photos: bool) -> str:
    """For the files in `folder`, once they are found under `name`."""
    task = get_task(config.task) if config.task else None
    paired = task is not None and any(column.name == "images" for column in task.columns)
    text = task.sample_text if task else 'text="a red bus"'
    needs = "It needs the `modeling_uniter` package."
    if is_export(folder):
        imports = "from onnxruntime import InferenceSession\nfrom transformers import AutoProcessor\n"
        imports += "from transformers.utils import cached_file"
        loading = 'session = InferenceSession(cached_file(checkpoint, "model.onnx"))'
        running = (
            "logits = session.run(None, {name: value.numpy() for name, value in inputs.items()})[0]\nprint(logits)"
        )
    elif (folder / ADAPTER_CONFIG).exists():
        imports, loading = "from modeling_uniter import load_model", "model, processor = load_model(checkpoint)"
    else:
        auto = task.model_class._auto_class if task else "AutoModel"
        imports = f"from transformers import {auto}, AutoProcessor"
        loading = f"model = {auto}.from_pretrained(checkpoint, trust_remote_code=True)"
    if "AutoProcessor" in imports:
        loading = f"processor = AutoProcessor.from_pretrained(checkpoint, trust_remote_code=True)\n{loading}"
        needs = "It runs this repository's code, and needs no other package of ours."
    if not is_export(folder):
        output, reading = ("logits", task.reading) if task else ("pooler_output", "pooler_output.shape")
        running = f"{output} = model(**inputs).{output}\nprint({reading})"

    if reads_photos:
        imports = f"from PIL import Image\n{imports}"
        inputs = 'photo = Image.new("RGB", (320, 240), "red")  # or the path of yours\n'
        inputs += f"inputs = processor(images={'[[photo, photo]]' if paired else 'photo'}, {text})"
    else:
        imports, shape = f"import torch\n{imports}", "1, 2, 4" if paired else "1, 4"
        inputs = (
            f"inputs = processor({text})\n"
            f'inputs["region_features"] = torch.randn({shape}, {config.region_feature_size})  # or your own\n'
            f'inputs["region_positions"] = torch.rand({shape}, 7)  # x1, y1, x2, y2, w, h and w·h, in 0–1\n'
            f'inputs["region_mask"] = torch.ones({shape}, dtype=torch.long)'
        )
    place = "  # this folder" if os.path.isabs(name) else ""
    literal = json.dumps(name, ensure_ascii=False)
    snippet = f"{imports}\n\ncheckpoint = {literal}{place}\n{loading}\n\n{inputs}\n{running}"
    return f"## Use\n\n{needs}\n\n```python\n{snippet}\n```\n"
