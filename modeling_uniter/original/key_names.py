"""The names that UNITER's relatives give its weights. VILLA's are the original's."""

import re
from collections.abc import Collection

from ..runtime.errors import UserError

_MMF_PREFIXES = {
    "uniter.uniter.text_embeddings.": "uniter.embeddings.",
    "uniter.uniter.img_embeddings.final_layer_norm.": "uniter.img_embeddings.LayerNorm.",
    "uniter.uniter.": "uniter.",
    "uniter.heads.mlm.cls.": "cls.",
    "uniter.heads.itm.cls.seq_relationship.": "itm_output.",
    "uniter.heads.mrc.region_classifier.": "region_classifier.net.",
    "uniter.heads.mrfr.feat_regress.": "feat_regress.net.",
    "uniter.heads.mrfr.linear_proj_": "feat_regress.",
}
# MMF's classifier is VQA's head under other names, whichever task it is for.
_MMF_CLASSIFIER = {"1.dense": "0", "1.LayerNorm": "2", "2": "3"}
_MMF_CLASSIFIER_KEY = re.compile(r"uniter\.heads\.([^.]+)\.classifier\.(1\.dense|1\.LayerNorm|2)\.(weight|bias)")
_VOLTA_KEY = re.compile(r"image_location_embeddings|\.attention_self\.|[tv]_pooler\.|v_LayerNorm")
_UNUSED = {
    r"cls\.seq_relationship\..*": "BERT's next-sentence head",
    r".*\.(position_ids|token_type_ids)": "a buffer of indices",
    r"cls\.predictions\.decoder\.bias": "a copy of cls.predictions.bias",
    r"uniter\.(uniter|heads\.[^.]+)\.pooler\..*": "a pooler of MMF's that this head does not use",
    r"(cls|feat_regress|region_classifier|itm_output)\..*": "a pre-training head, which this task does not use",
}


def original_names(keys: Collection[str], name: str) -> dict[str, str]:
    """Each key as the original release writes it. Keys that have no such name stay as they are."""
    if any(_VOLTA_KEY.search(key) for key in keys):
        raise UserError(
            f"{name} is a VOLTA checkpoint. VOLTA's UNITER is another model, with its own vocabulary, box inputs and "
            f"poolers, and cannot be converted. Use the original's, VILLA's or MMF's."
        )
    names = {key: _plain(key) for key in keys}
    if "img_embeddings.img_linear.weight" in names.values():  # the encoder, saved on its own
        return {key: f"uniter.{plain}" for key, plain in names.items()}
    if any(plain.startswith("uniter.uniter.") for plain in names.values()):
        heads = [match[1] for plain in names.values() if (match := _MMF_CLASSIFIER_KEY.fullmatch(plain))]
        head = next(iter(heads), "itm")
        has_pooler = f"uniter.heads.{head}.pooler.dense.weight" in names.values()
        pooler = f"uniter.heads.{head}.pooler." if has_pooler else "uniter.uniter.pooler."
        return {key: _from_mmf(plain, head, pooler) for key, plain in names.items()}
    return names


def _plain(key: str) -> str:
    key = re.sub(r"^(module\.|model\.)*(bert\.(?=uniter\.|cls\.|\w+_output\.|feat_|region_|attn|fc\.))?", "", key)
    return re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", key))


def _from_mmf(key: str, head: str, pooler: str) -> str:
    if ".pooler." in key:  # each of MMF's heads owns one
        return key.replace(pooler, "uniter.pooler.")
    if (match := _MMF_CLASSIFIER_KEY.fullmatch(key)) and match[1] == head:
        return f"vqa_output.{_MMF_CLASSIFIER[match[2]]}.{match[3]}"
    prefix = next((prefix for prefix in _MMF_PREFIXES if key.startswith(prefix)), None)
    return key if prefix is None else _MMF_PREFIXES[prefix] + key.removeprefix(prefix)


def why_unused(key: str) -> str | None:
    return next((reason for pattern, reason in _UNUSED.items() if re.fullmatch(pattern, key)), None)
