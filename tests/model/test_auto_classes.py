import json
import os

import torch
from support import run_python
from transformers import AutoModel, AutoModelForPreTraining, AutoProcessor

from modeling_uniter import UniterForPreTraining, UniterModel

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
