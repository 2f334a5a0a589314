"""The script that a user would write with Transformers in place of `uniter index` and `uniter search`.

python plain_siglip.py index PHOTOS VECTORS
python plain_siglip.py search VECTORS TEXT
"""

import sys
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModel, AutoProcessor

NAME, BATCH = "google/siglip2-base-patch16-224", 16


class PlainSiglip:
    def __init__(self) -> None:
        self.model, self.processor = AutoModel.from_pretrained(NAME), AutoProcessor.from_pretrained(NAME)

    @torch.inference_mode()
    def vectors(self, files: list[Path]) -> torch.Tensor:
        inputs = self.processor(images=[Image.open(file).convert("RGB") for file in files], return_tensors="pt")
        return torch.nn.functional.normalize(self.model.get_image_features(**inputs).pooler_output)

    @torch.inference_mode()
    def search(self, vectors: torch.Tensor, text: str) -> list[int]:
        inputs = self.processor(text=[text.lower()], padding="max_length", max_length=64, return_tensors="pt")
        scores = vectors @ self.model.get_text_features(**inputs).pooler_output[0]
        return scores.topk(min(10, len(scores))).indices.tolist()


if __name__ == "__main__":
    action, source, last = sys.argv[1:]
    plain = PlainSiglip()
    if action == "index":
        files = sorted(Path(source).iterdir())
        torch.save(torch.cat([plain.vectors(files[n : n + BATCH]) for n in range(0, len(files), BATCH)]), last)
    else:
        print(plain.search(torch.load(source), last))
