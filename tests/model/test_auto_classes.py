import json
import os

import torch
from peft import LoraConfig, get_peft_model
from support import random_inputs, run_python, tiny_config
from transformers import AutoModel, AutoModelForPreTraining, AutoModelForSequenceClassification, AutoProcessor

from modeling_uniter import UniterForPreTraining, UniterForSequenceClassification, UniterModel, load_model

WITHOUT_THE_PACKAGE = """
import json, sys
sys.modules["modeling_uniter"] = None
from transformers import AutoModel, AutoModelForPreTraining, AutoProcessor
folder, photo = sys.argv[1:]
inputs = AutoProcessor.from_pretrained(folder, trust_remote_code=True)(text="a red circle", images=photo)
encoder, model = (auto.from_pretrained(folder, trust_remote_code=True) for auto in (AutoModel, AutoModelForPreTraining))
print(json.dumps([encoder(**inputs).pooler_output.tolist(), model(**inputs).logits.tolist()]))
"""


def test_auto_classes_load_with_and_without_the_package(pretrained, scenes, tmp_path):
    photo = scenes.photos / "00001.png"
    inputs = AutoProcessor.from_pretrained(pretrained)(text="a red circle", images=photo)
    encoder, model = AutoModel.from_pretrained(pretrained), AutoModelForPreTraining.from_pretrained(pretrained)
    assert (type(encoder), type(model)) == (UniterModel, UniterForPreTraining)

    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path)}
    pooled, logits = json.loads(run_python("-c", WITHOUT_THE_PACKAGE, pretrained, photo, env=environment, cwd=tmp_path))
    torch.testing.assert_close(torch.tensor(pooled), encoder(**inputs).pooler_output)
    torch.testing.assert_close(torch.tensor(logits), model(**inputs).logits)


def test_a_vqa_model_loads_without_the_package(train, searchable, scenes, tmp_path):
    folder, photo = tmp_path / "model", scenes.photos / "00001.png"
    train("vqa", folder, model=searchable, vqa_shortcut=True, answer_epochs=1)
    script = WITHOUT_THE_PACKAGE.replace("ForPreTraining", "ForVisualQuestionAnswering")
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    _, logits = json.loads(run_python("-c", script, folder, photo, env=environment, cwd=tmp_path))
    model, processor = load_model(folder)
    torch.testing.assert_close(torch.tensor(logits), model(**processor(text="a red circle", images=photo)).logits)


def test_a_classifier_from_a_config_takes_pefts_own_wrapper():
    model, inputs = AutoModelForSequenceClassification.from_config(tiny_config()).eval(), random_inputs()
    assert type(model) is UniterForSequenceClassification
    expected = model(**inputs).logits
    wrapped = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"]))
    torch.testing.assert_close(wrapped(**inputs).logits, expected)


def test_from_pretrained_reads_a_bert(scenes):
    ids = torch.tensor([[2, 9, 7, 3]])
    expected = AutoModel.from_pretrained(scenes.bert)(ids).last_hidden_state
    for model in (UniterModel.from_pretrained(scenes.bert), UniterForPreTraining.from_pretrained(scenes.bert).uniter):
        torch.testing.assert_close(model(ids).last_hidden_state, expected, atol=1e-5, rtol=1e-5)
