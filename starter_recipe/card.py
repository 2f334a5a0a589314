"""What the starter's cards say of where it comes from."""

LEARNT_FROM = {
    "retrieval": "their captions, those captions with one word changed by rule, and rule-made statements",
    "referring": "rule-made phrases, some of which end with words from their captions",
    "vqa": "their questions, what the starter for retrieval learnt from, and rule-made questions",
}
CREDITS = (
    "Photos, boxes and captions: COCO (Lin et al. 2014; Chen et al. 2015; annotations under CC BY 4.0, each photo "
    "under its own Flickr licence). Questions: VQA v1 and v2 (Antol et al. 2015; Goyal et al. 2017; CC BY 4.0), VQA-X "
    "(Park et al. 2018) and A-OKVQA (Schwenk et al. 2022; Apache 2.0). It holds no photo, caption or question."
)
OVERLAP = (
    "Those photos are of COCO's val2017, and a few of its train2017. So they overlap COCO's own validation sets, the "
    "Karpathy splits, the validation sets of VQA v1, VQA v2, OK-VQA and A-OKVQA, and SugarCrepe, SugarCrepe++, VALSE, "
    "VSR, POPE and RefCOCOS; the few may be in Visual Genome, GQA and RefCOCO/+/g too. A score on those is not a clean "
    "one. Its detector was trained on train2017, which holds the photos of RefCOCO/+/g."
)


def origin(task: str, photos: int, steps: int) -> dict[str, object]:
    story = f"This is the starter of modeling_uniter. It learnt from {photos:,} COCO photos: {LEARNT_FROM[task]}."
    return {
        "story": f"{story} It reads English, and counts and places the 80 classes of its detector.\n\n{OVERLAP}",
        "settings": {"updates": steps},
        "licence": f"{CREDITS} The base model, SigLIP 2 and DETR are under Apache 2.0.",
    }
