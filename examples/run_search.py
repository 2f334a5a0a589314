"""Search photos with the starter, with no labels and no training.

    python examples/run_search.py [PHOTOS [QUERY ...]]

Without a folder, it takes the sample photos that come with scikit-learn and Matplotlib, and the mirror image of one.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from matplotlib.cbook import get_sample_data
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images

from modeling_uniter import build_index

QUERIES = ["a temple by a lake", "an orange flower", "a person on the left", "a person on the right"]


def sample_photos(folder):
    folder.mkdir()
    for path in load_sample_images().filenames:
        shutil.copy(path, folder)
    portrait = Image.open(get_sample_data("grace_hopper.jpg"))
    wide = ImageOps.pad(portrait, (3 * portrait.width, portrait.height), color="gray", centering=(0, 0))
    wide.save(folder / "portrait.jpg")
    ImageOps.mirror(wide).save(folder / "portrait_mirrored.jpg")
    return folder


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", nargs="?", help="a folder or an archive")
parser.add_argument("queries", nargs="*", default=QUERIES)
given = parser.parse_args()

with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
    photos = given.photos or sample_photos(Path(scratch, "photos"))
    index = build_index(images=photos, output_dir=Path(scratch, "index"))
    for query in given.queries:
        print(f"{query}: {', '.join(hit['image'] for hit in index.search(query, top_k=2))}")
