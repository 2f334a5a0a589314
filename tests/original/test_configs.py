import json
import logging

import pytest
from support import hub_model, read_json, shared

from modeling_uniter.original.checkpoints import CASED_TOKENIZER
from modeling_uniter.training.arguments import read_recipe

COMMON = {
    "model_config": "/pretrain/pretraining/config.json",
    "output_dir": "/storage/run",
    "compressed_db": False,
    "max_txt_len": 60,
    **{"conf_th": 0.2, "min_bb": 10, "max_bb": 100, "num_bb": 36},
    **{"train_batch_size": 400, "val_batch_size": 400, "gradient_accumulation_steps": 1},
    **{"learning_rate": 1e-3, "num_train_steps": 2, "warmup_steps": 1, "valid_steps": 1},
    **{"optim": "adamw", "betas": [0.9, 0.98], "weight_decay": 0.01, "dropout": 0.1, "grad_norm": 2.0},
    **{"seed": 42, "fp16": True, "n_workers": 0, "pin_mem": True},
}
VCR_IMAGES = "/img/vcr_gt_val/;/img/vcr_val/"


def data(texts, images, lists=False):
    files = {"txt": f"/txt/{texts}.db", "img": images}
    training = {f"train_{kind}_db{'s' * lists}": [path] if lists else path for kind, path in files.items()}
    return training | {f"val_{kind}_db": path for kind, path in files.items()}


def corpora(texts, images, tasks):
    entry = {"name": "coco", "db": [f"/txt/{texts}.db"], "img": [images], "tasks": tasks}
    return {"train_datasets": [entry | {"mix_ratio": [1] * len(tasks)}], "val_datasets": [entry], "mrm_prob": 0.15}


# Each task's own options, a metric, and a part of its prediction file.
CASES = {
    "pretrain": (
        corpora("captions", "/img/coco/", ["itm", "mlm", "mrfr", "mrckl"]) | {"itm_ot_lambda": 0.1},
        "mlm_loss",
        '"900"',
    ),
    "vcr-pretrain": (corpora("vcr_val", VCR_IMAGES, ["mlm", "mrfr", "mrckl"]), "mrc_kl_loss", '"val-10"'),
    "retrieval": (
        data("captions", "/img/coco/", True) | {"train_batch_size": 2, "negative_size": 3, "hard_neg_size": 1},
        "image_r1",
        '"score"',
    ),
    "vqa": (
        data("vqa_val", "/img/coco_all/", True) | {"lr_mul": 10.0, "n_workers": 1},
        "accuracy",
        '"question_id": 42000',
    ),
    "entailment": (data("ve_dev", "/img/coco/"), "accuracy", '"pair-0": "'),
    "nlvr2": (
        data("nlvr2_dev", "/img/nlvr2_dev/") | {"model": "paired-attn", "use_img_type": True},
        "consistency",
        "dev-850-0-1,",
    ),
    "vcr": (
        data("vcr_val", VCR_IMAGES, True) | {"checkpoint": "/pretrain/vcr_pretraining/checkpoint.pt"},
        "q_ar",
        "\nval-2,",
    ),
    "referring": (
        data("refcoco_val", "/img/re_coco_gt")
        | {"val_img_db": "/img/re_coco_det", "train_batch_size": 2}
        | {"mlp": 2, "conf_th": -1, "num_bb": 100},
        "accuracy",
        '"sent_id": 11',
    ),
}


@pytest.mark.parametrize("task", CASES)
def test_a_config_database_and_checkpoint_train_evaluate_and_predict(task, uniter, tmp_path):
    hub_model(CASED_TOKENIZER)
    options, metric, fragment = CASES[task]
    config = COMMON | {"checkpoint": "/pretrain/pretraining/checkpoint-fp16.pt"} | options
    (tmp_path / "train-2gpu.json").write_text(json.dumps(config, indent="\t"))
    (tmp_path / "answers.txt").write_text("\n".join(f"answer {index}" for index in range(13)))
    root = shared("reference/original-db")
    remap = {"/txt": root / "txt_db", "/img": root / "img_db", "/pretrain": shared("reference/parity")}
    flags = [part for pair in remap.items() for part in ("--remap", "{}={}".format(*pair))]
    flags += ["--allow-overlap"]  # each task has one database, which serves for both
    flags += ["--answers", tmp_path / "answers.txt"] if task == "vqa" else []
    trained = uniter("train", task, "--recipe", tmp_path / "train-2gpu.json", *flags, "--output-dir", tmp_path / "out")

    (held_out,) = read_recipe(task, tmp_path / "train-2gpu.json", remap)["validation_sets"]
    inputs = ["--data", *held_out["table"], "--regions", *held_out["regions"]]
    inputs += ["--extra-regions", *held_out["extra_regions"]] if "extra_regions" in held_out else []
    assert uniter("evaluate", tmp_path / "out", *inputs)[metric] == pytest.approx(trained[metric], abs=1e-4)
    uniter("predict", tmp_path / "out", *inputs, "--output", tmp_path / "results")
    assert fragment in (tmp_path / "results").read_text()
    assert read_json(tmp_path / "out/config.json")["vocab_size"] == (201 if task.startswith("vcr") else 120)


def test_the_shipped_vqa_config_is_our_base_recipe(tmp_path, caplog):
    shipped = {"train_batch_size": 5120, "gradient_accumulation_steps": 5, "learning_rate": 8e-5, "lr_mul": 10.0}
    shipped |= {"num_train_steps": 6000, "warmup_steps": 600, "valid_steps": 500, "mask_dir": "/left/over"}
    (path := tmp_path / "train-vqa-base-4gpu.json").write_text(json.dumps(COMMON | shipped))
    with caplog.at_level(logging.INFO, "modeling_uniter"):
        translated = read_recipe("vqa", path)
    for name, value in (read_recipe("vqa", "base") | {"warmup_steps": 600}).items():
        assert translated[name] == value, name
    assert "5120 tokens × 4 GPUs × 5 accumulated = an effective batch of 102400 tokens" in caplog.text
    assert all(f"`{name}` is not used" in caplog.text for name in ("mask_dir", "output_dir", "compressed_db"))

    with pytest.raises(ValueError, match="--original-gpus"):
        read_recipe("vqa", path.rename(tmp_path / "hps.json"))
    assert read_recipe("vqa", tmp_path / "hps.json", gpus=1)["batch_tokens"] == 25600


def test_values_mean_what_they_say(tmp_path):
    def read(**options):
        (path := tmp_path / "train-2gpu.json").write_text(json.dumps(COMMON | options))
        return read_recipe("nlvr2", path)

    options = read(train_batch_size="400", use_img_type="false", learning_rate="3e-5")
    assert (options["batch_tokens"], options["second_image_type"], options["learning_rate"]) == (800, 1, 3e-5)
    for name, value in {"betas": [0.9], "model": "quad", "train_batch_size": 0, "max_bb": "many"}.items():
        with pytest.raises(ValueError, match=f"{name}.? cannot be"):
            read(**{name: value})
