"""A region store as a dataset repository."""

import json
from pathlib import Path

from huggingface_hub import DatasetCardData

from ..data.store import MANIFEST, STATE, RegionStore, shard_names
from ..runtime.errors import UserError
from .card_text import CARD, MARK, describe_extractor, write_markdown

TEXT = """{mark}

# Region features for UNITER

{photos:,} photos with {regions:,} regions. {extractor}.

A row holds a photo's `key` and size, and its regions' `features` (float16) and pixel `boxes` (float32) as
little-endian bytes. The photos themselves are not here, but the features derive from them, and their terms apply.

```python
from modeling_uniter import RegionStore

store = RegionStore({name})
print(next(iter(store.values())).features.shape)
```

The `uniter` commands take this repository's name as `--regions`, and `datasets.load_dataset` opens the rows.
"""


def stage_store(source: Path, folder: Path, repo_id: str, license: str | None) -> dict[str, Path]:
    """The store's files where they are, and its card: a README that the user put there, or ours in `folder`."""
    store, shards = RegionStore(source), shard_names(source)
    if not len(store):
        raise UserError(f"{source} holds no photos yet. Run `uniter extract` again.")
    files = {name: source / name for name in (MANIFEST, STATE, "dataset_info.json", CARD, *shards)}
    if not files[CARD].exists():
        files[CARD] = folder / CARD
        text = TEXT.format(
            mark=MARK,
            photos=len(store),
            regions=int(store.catalog["num_regions"].to_numpy().sum(dtype=int)),
            extractor=describe_extractor(store.extractor, store.feature_size),
            name=json.dumps(repo_id),
        )
        configs = [{"config_name": "default", "data_files": "regions-*.arrow"}]
        write_markdown(folder, DatasetCardData(license=license or "unknown", tags=["uniter"], configs=configs), text)
    return files
