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
from transformers import AutoModel, AutoModelForPreTraining, AutoModelForVisualQuestionAnswering, AutoProcessor
pretrained, vqa, photo = sys.argv[1:]
inputs = AutoProcessor.from_pretrained(pretrained, trust_remote_code=True)(text="a red circle", images=photo)
loads = [(AutoModel, vqa), (AutoModelForPreTraining, pretrained), (AutoModelForVisualQuestionAnswering, vqa)]
models = (auto.from_pretrained(folder, trust_remote_code=True) for auto, folder in loads)
print(json.dumps([model(**inputs)[0].tolist() for model in models]))
"""


def test_auto_classes_load_with_and_without_the_package(train, searchable, scenes, tmp_path):
    vqa, photo = tmp_path / "vqa", scenes.photos / "00001.png"
    train("vqa", vqa, model=searchable)
    inputs = AutoProcessor.from_pretrained(searchable)(text="a red circle", images=photo)
    models = [AutoModel.from_pretrained(vqa), AutoModelForPreTraining.from_pretrained(searchable), load_model(vqa)[0]]
    assert [type(model) for model in models[:2]] == [UniterModel, UniterForPreTraining]

    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    found = json.loads(run_python("-c", WITHOUT_THE_PACKAGE, searchable, vqa, photo, env=environment, cwd=tmp_path))
    torch.testing.assert_close(list(map(torch.tensor, found)), [model(**inputs)[0] for model in models])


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
