"""The commands that turn a checkpoint into another form, or publish it."""

from ..checkpoints.converting import convert_checkpoint
from ..checkpoints.publishing import push_to_hub
from ..checkpoints.starter import STARTER_TASKS
from ..inference.export import export_model
from ..original.checkpoints import CASED_TOKENIZER
from ..tasks.registry import TASKS
from .parser import Parser, Run


def convert_command(parser: Parser) -> Run:
    """Write a checkpoint of the original release, VILLA or MMF as an ordinary one."""
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a file, a run folder, a tar archive or a URL")
    parser.add_argument("--output-dir", required=True, metavar="DIR")
    parser.add_argument(
        "--config", metavar="JSON", help="the original's model config; not needed at base or large size"
    )
    parser.add_argument("--answers", metavar="FILE", help="VQA's ans2label.json; default: the run folder's")
    parser.add_argument("--tokenizer", default=CASED_TOKENIZER, metavar="NAME_OR_DIR", help="default: %(default)s")
    parser.add_argument("--weights", metavar="NAME_OR_FILE", help="the bottom-up detector to read photos with")
    return convert_checkpoint


def export_command(parser: Parser) -> Run:
    """Write a checkpoint as ONNX. `predict`, `evaluate` and the pipelines take the result like any other model."""
    parser.add_argument(
        "model", metavar="MODEL", help="a checkpoint or LoRA adapter: a folder, a Hub name or `starter`"
    )
    parser.add_argument("--output-dir", required=True, metavar="DIR")
    parser.add_switch("--int8", "quantise the encoder: smaller, and less exact")
    parser.add_argument("--task", choices=list(TASKS), help="default: the checkpoint's own")
    return export_model


def push_command(parser: Parser) -> Run:
    """Publish a checkpoint, adapter, export or region store on the Hub. An original checkpoint is converted first."""
    parser.add_argument(
        "source", metavar="MODEL", help="a folder, `starter`, or a file, archive or URL of the original's"
    )
    parser.add_argument("repo_id", metavar="REPO", help="such as your-name/uniter-vqa")
    parser.add_switch("--private", "create it private, and refuse a public one")
    parser.add_argument("--license", metavar="ID", help="the licence for the card, such as mit or cc-by-4.0")
    parser.add_argument("--revision", metavar="BRANCH", help="default: main")
    parser.add_argument("--commit-message", metavar="TEXT")
    parser.add_argument("--task", choices=STARTER_TASKS, help="which starter; default: retrieval")
    parser.add_switch("--space", "publish the page of `uniter serve` as a Space, with the model inside")
    return push_to_hub
