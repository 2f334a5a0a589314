"""The commands that run a study and write its report."""

from transformers import TrainingArguments

from ..ablation.run import run_ablation
from ..ablation.study import ROWS
from ..probing.run import PROBES, run_probe
from ..probing.segmentation import INSTANCE_HEADS
from .parser import Parser, Run

MAIN_PROBE_OPTIONS = (
    *("backbones", "backbone_size", "images", "train", "validation", "validation_fraction", "columns", "output_dir"),
    *("groups", "recipe", "head_width", "batch_size", "overwrite", "max_steps", "learning_rate", "seeds"),
)


def ablate_command(parser: Parser) -> Run:
    """Train rows of the paper's ablations, and write their table and plot. The same command again resumes."""
    parser.add_argument("study", metavar="STUDY", help="a study file, or `scenes` for drawn scenes")
    parser.add_argument("--output-dir", required=True, metavar="DIR")
    parser.add_list("--rows", "ROW", f"default: the study's own, or all that have data, of {', '.join(ROWS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="N", help="default: 0 1 2")
    return run_ablation


def probe_command(parser: Parser) -> Run:
    """Compare frozen backbones by what a small head can read from their features."""
    parser.usage = "%(prog)s PROBE… --backbone NAME… --images PHOTOS --train TABLE --validation TABLE --output-dir DIR"
    parser.shorten_help(lambda given: MAIN_PROBE_OPTIONS, lambda given: ())
    summary = f"{', '.join(PROBES)}. With several, PROBE=PATH gives a table or photos to one alone"
    parser.add_argument("probe", nargs="+", choices=list(PROBES), metavar="PROBE", help=summary)
    parser.add_argument(
        "--seeds", nargs="+", type=int, metavar="N", help="one head for each, with their mean and spread"
    )
    summary = "[untrained:]MODEL[:LAYER], where MODEL is a Hub name, a folder, or a file of OFA, MoCo v3 or MAE"
    parser.add_list("--backbone", "NAME", summary, dest="backbones", required=True)
    parser.add_argument("--backbone-size", type=int, metavar="N", help="side of the square that they see; default: 224")
    parser.add_list("--images", "PHOTOS", "folders or archives, unless the table has the photos or their paths")
    parser.add_split_flags(required=True)
    parser.add_reading_flags()
    parser.add_argument("--groups", metavar="JSON", help="for attributes: each group's members")
    parser.add_argument("--recipe", choices=["laptop", "paper"], help="the head's size and training; default: laptop")
    parser.add_argument("--head", choices=INSTANCE_HEADS, help="for instances; default: the recipe's")
    parser.add_argument("--head-width", type=int, metavar="N", help="for instances and parts")
    parser.add_argument("--batch-size", type=int, metavar="N", help="boxes or photos in an update, over all devices")
    parser.add_switch("--overwrite", "replace results that had other data or options")
    parser.add_training_flags(
        TrainingArguments,
        output_dir="where the heads and the report go",
        max_steps="updates to train each head for; default: the recipe's",
        learning_rate="the peak rate",
    )
    return run_probe
