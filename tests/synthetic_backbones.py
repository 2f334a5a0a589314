"""Small backbones with made-up weights, saved as their authors publish them."""

import argparse
import json
import zlib

import numpy as np
import timm
import torch
import transformers as tf
from support import read_json, shared

SMALL = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
VIT = SMALL | {"image_size": 96, "patch_size": 16}
SWIN = {"embed_dim": 24, "depths": [1] * 4}
TEXT = SMALL | {"vocab_size": 16, "bos_token_id": 0, "eos_token_id": 1}


def ofa_weight(name, shape):
    """The golden case's rule."""
    values = 2 * np.random.default_rng(zlib.crc32(name.encode())).random(shape) - 1
    if name.endswith("bn3.weight"):
        values = 0.25 * (1 + 0.25 * values)
    elif name.endswith("c_attn"):
        values = 1 + 0.5 * values
    elif len(shape) == 1:
        values = 1 + 0.25 * values if name.endswith(("weight", "running_var")) else 0.1 * values
    elif "rel_pos_table" in name:
        values = 2 * values
    elif not any(part in name for part in ("embed_tokens", "positions", "type_embedding")):
        rows = values.reshape(shape[0], -1)
        values = ((rows - rows.mean(1, keepdims=True)) * (6 / rows.shape[1]) ** 0.5).reshape(shape)
    return torch.from_numpy(values).float()


def ofa_state(size):
    shapes = read_json(shared("reference/probing/keys.json"))[size]
    unused = ("num_batches_tracked", "rp_bucket")
    return {
        name: torch.tensor(0) if name.endswith(unused) else ofa_weight(name, shape) for name, shape in shapes.items()
    }


def save_ofa(folder, size="small"):
    torch.save(ofa_state(size) | {"decoder.layer_norm.weight": torch.ones(3)}, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps({"model_type": "ofa"}))
    return folder


def save_fairseq_ofa(folder):
    state = {
        name.replace("self_attn_mid_layer_norm", "attn_ln").replace("ffn_layer_norm", "ffn_layernorm"): value
        for name, value in ofa_state("small").items()
    }
    content = {"args": argparse.Namespace(arch="ofa"), "model": state | {"encoder.version": torch.ones(1)}}
    torch.save(content, folder / "ofa.pt")
    return folder / "ofa.pt"


def timm_vit(heads, **options):
    model = timm.models.VisionTransformer(96, embed_dim=48, depth=2, num_heads=heads, **options).eval()
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return model


def save_moco(folder, model=None):
    state = (model or timm_vit(12)).state_dict()
    towers = {
        f"module.{tower}.{name}": value * sign
        for tower, sign in (("base_encoder", 1), ("momentum_encoder", -1))
        for name, value in state.items()
    }
    torch.save({"epoch": 300, "arch": "vit_small", "state_dict": towers}, folder / "moco.pth.tar")
    return folder / "moco.pth.tar"


def save_fine_tuned_mae(folder):
    torch.save({"model": timm_vit(1, global_pool="avg").state_dict()}, folder / "mae.pth")
    return folder / "mae.pth"


def save_timm(folder, name="test_vit", **options):
    timm.models.save_for_hf(timm.create_model(name, **options), folder, model_args=options, safe_serialization=True)
    return folder


def saver(build, processor=tf.ViTImageProcessor):
    def save(folder):
        build().save_pretrained(folder)
        processor().save_pretrained(folder)
        return folder

    return save


def flava():
    towers = {"image_config": VIT, "text_config": TEXT, "multimodal_config": SMALL}
    return tf.FlavaForPreTraining(tf.FlavaConfig(**towers, hidden_size=48, init_codebook=False))


SAVERS = {
    "clip": saver(lambda: tf.CLIPModel(tf.CLIPConfig(text_config=TEXT, vision_config=VIT)), tf.CLIPImageProcessor),
    "clip tower": saver(lambda: tf.CLIPVisionModel(tf.CLIPVisionConfig(**VIT)), tf.CLIPImageProcessor),
    "flava": saver(flava, tf.FlavaImageProcessor),
    "mae": saver(lambda: tf.ViTMAEForPreTraining(tf.ViTMAEConfig(**VIT, decoder_num_hidden_layers=1))),
    "fine-tuned vit": saver(lambda: tf.ViTForImageClassification(tf.ViTConfig(**VIT, initializer_range=0.05))),
    "registers": saver(lambda: tf.Dinov2WithRegistersModel(tf.Dinov2WithRegistersConfig(**VIT))),
    "fine-tuned mae file": save_fine_tuned_mae,
    "moco": save_moco,
    "ofa": save_ofa,
    "fairseq ofa": save_fairseq_ofa,
    "timm vit": save_timm,
    "timm resnet": lambda folder: save_timm(folder, "test_resnet"),
    "timm swin": lambda folder: save_timm(folder, "swin_tiny_patch4_window7_224", **SWIN),
}
