import inspect
import re
import shlex

import pytest
from PIL import Image
from support import ROOT, hub_model
from transformers import PreTrainedConfig, PreTrainedModel, Trainer, TrainingArguments

import modeling_uniter

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
LIBRARY_BASES = (PreTrainedConfig, PreTrainedModel, Trainer, TrainingArguments)  # their arguments are documented there


def anchors(page):
    titles = re.findall("^#+ (.*)", page.read_text("utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_every_public_name_exists_and_is_documented():
    page = (ROOT / "docs" / "python.md").read_text("utf-8")
    for name in modeling_uniter.__all__:
        assert getattr(modeling_uniter, name).__doc__, name
        assert f"`{name}" in page, name


@pytest.mark.parametrize("name", sorted(set(modeling_uniter.__all__) - {"UserError"}))
def test_a_public_name_documents_its_arguments(name):
    public = getattr(modeling_uniter, name)
    described = public.forward if name.startswith("UniterFor") or name == "UniterModel" else public
    inherited = [inspect.signature(base).parameters for base in LIBRARY_BASES if base in getattr(public, "__mro__", ())]
    documentation = " ".join(part.__doc__ or "" for part in (described, *getattr(public, "__mro__", ())))
    arguments = set(inspect.signature(described).parameters).difference(
        ["self", "args", "others", "kwargs"], *inherited
    )
    assert not {argument for argument in arguments if not re.search(rf"\b{argument}\b", documentation)}


def test_links_lead_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, name, anchor)


def test_every_python_snippet_runs_and_every_command_on_the_demo(uniter, tmp_path, monkeypatch):
    """Pages share a folder, as a reader's commands would. Only the commands' training is cut short."""
    list(map(hub_model, ("sentence-transformers/all-MiniLM-L6-v2", "google/siglip2-base-patch16-224")))
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (64, 48), "red").save("photo.jpg")
    for page in PAGES:
        names = {}
        for language, block in re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.S):
            if language == "python":
                exec(block, names)
                continue
            for words in (shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()):
                if words[:1] == ["uniter"] and any(word.split("/")[0] == "demo" for word in words[2:]):
                    uniter(*words[1:], *["--max-steps", 5] * (words[1] in ("demo", "train")))
    for made in ("why.png", "demo/why.html", "demo/hits.html"):
        assert (tmp_path / made).stat().st_size
    assert modeling_uniter.load_model("adapter")[0].task == "vqa" and len(modeling_uniter.RegionStore("own_store")) == 1
