"""The command line's argument parsers."""

import argparse
import re
from functools import cache
from string import Template
from typing import Any, NoReturn, get_origin

from rfs_dist.config import SETTING_SPECS, SETTING_TYPES
from rfs_dist.errors import UsageError, validate_flag_name
from rfs_dist.grading.registry import COMPLETION_GRADERS
from rfs_dist.prompts.templates import PROTOCOLS
from rfs_dist.tasks.registry import TASKS
from rfs_dist.versions import __version__

EXAMPLES = """\
examples:
  accelerate launch -m rfs_dist --subsets all     all of MMLU on every GPU
  rfs-dist --tasks mmlu_pro,mmlu_redux            several benchmarks, one load
  rfs-dist --tasks math500                        generated answers, as in the book
  rfs-dist --think 0,256,1024                     accuracy by thinking budget
  rfs-dist --device cpu --limit 5                 one process, for debugging
  rfs-dist compare RUN_A RUN_B                    did the score really change?
  rfs-dist compare SWEEP                          which checkpoint is best?
  rfs-dist report RUN... --output report.html     charts and every question
  rfs-dist grade FILE --output DIR                grade completions from anywhere
  rfs-dist lm-eval --model rfs_dist ...           any task of lm-eval, on this engine
  rfs-dist merge DIR                              a sharded checkpoint, as one file

exit status: 0 done, 1 failed, 2 wrong usage, 3 a gate did not hold
"""
JSON_HELP = "print results.json, and nothing else, on stdout"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        for name in re.findall(r"--(\w+)", message):
            validate_flag_name(name)
        raise UsageError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def build_run_parser() -> argparse.ArgumentParser:
    """Omitted flags parse as None, so that `EvalConfig` alone holds the defaults."""
    parser = _Parser(
        prog="rfs-dist",
        description="Score a model on the MMLU family, MATH-500, GSM8K or your own data.\n"
        "An interrupted run continues when the same command is run again.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"rfs_dist {__version__}")
    get_group = cache(parser.add_argument_group)
    for name, spec in SETTING_SPECS.items():
        _add_setting(get_group(spec.group), name)
    add = get_group("running").add_argument
    add("--json", action="store_true", help=JSON_HELP)
    add("--show_prompt", action="store_true", help="print the first question's prompt, and stop")
    return parser


def build_compare_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="rfs-dist compare",
        description="Compare two runs question by question; differences are B minus A. For a sweep "
        "or more runs, name the best, and test each against the baseline and the previous one.",
    )
    _add_run_arguments(parser)
    parser.add_argument(
        "--max_drop",
        type=float,
        metavar="POINTS",
        help="exit with 3 unless the 95%% interval rules out that B is more than this below A",
    )
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    return parser


def build_grade_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="rfs-dist grade",
        description="Grade a file of completions, or grade a saved run again. No model is loaded.",
    )
    add = parser.add_argument
    add(
        "source",
        metavar="FILE|RUN",
        help="a question file with a completion column (a text or a list), or a run directory",
    )
    add("--grader", metavar="NAME", help=_format_help("grader"))
    add("--columns", help="the role of each column, such as completion=output,answer=gt")
    add("--output", metavar="DIR", help="the run directory to write (default: none)")
    add("--json", action="store_true", help=JSON_HELP)
    return parser


def build_merge_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="rfs-dist merge",
        description="Write the model of a sharded (FSDP) checkpoint as one file. Its index is a "
        "pickle, so merge only checkpoints that you trust.",
    )
    parser.add_argument("directory", metavar="DIR", help="the checkpoint's directory")
    return parser


def build_report_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="rfs-dist report",
        description="Write a self-contained page about runs, or their table of subjects.",
    )
    _add_run_arguments(parser)
    parser.add_argument(
        "--output",
        metavar="FILE",
        default="report.html",
        help="an .html page, or the table of subjects as .csv or .md (default: report.html)",
    )
    return parser


def _add_setting(group: argparse._ArgumentGroup, name: str) -> None:
    spec, value_type = SETTING_SPECS[name], SETTING_TYPES[name]
    options: dict[str, Any] = {"metavar": spec.metavar}
    if value_type in (bool, bool | None):
        options = {"action": "store_true", "default": None}
    elif get_origin(value_type) is tuple:
        options |= {"nargs": "+", "action": "extend"}
    elif value_type is float:
        options["type"] = float
    elif spec.minimum is not None:
        options["type"] = _parse_limit if name == "limit" else int
    group.add_argument(f"--{name}", help=_format_help(name), **options)
    if spec.negation_help:
        group.add_argument(
            f"--no_{name}", dest=name, action="store_false", default=None, help=spec.negation_help
        )


def _format_help(setting_name: str) -> str:
    return Template(SETTING_SPECS[setting_name].help).substitute(
        tasks=", ".join(TASKS),
        protocols=", ".join(PROTOCOLS),
        graders=", ".join(COMPLETION_GRADERS),
    )


def _parse_limit(text: str) -> int | float:
    """Pass a fraction on to `EvalConfig`, which explains the equivalent of lm-eval's."""
    try:
        return int(text) if text.lstrip("-").isdecimal() else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"invalid number value: {text!r}") from None


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a run or sweep directory")
    parser.add_argument(
        "--baseline",
        metavar="NAME",
        help="one of the runs, or the directory of another (default: the first)",
    )
