"""The typed keywords of `evaluate` must match the settings that `EvalConfig` declares."""

import dataclasses
import typing

from rfs_dist import api
from rfs_dist.cli import parser
from rfs_dist.config import EvalConfig
from rfs_dist.records import build_settings_record
from rfs_dist.tasks.registry import TASKS


def test_flags_keywords_settings_and_their_record_agree():
    settings = {field.name for field in dataclasses.fields(EvalConfig)}
    assert set(vars(parser.build_run_parser().parse_args([]))) == settings | {"show_prompt", "json"}
    assert set(
        build_settings_record(EvalConfig(protocol="letter", shots=0, chat=False))
    ) == settings - {"download_only", "speculative_tokens"}
    keywords = {*api.Flags.__annotations__, "model", "tokenizer", "tasks"}
    assert keywords == settings - {"download_only"} | {"no_chat", "no_bos", "no_shuffle_choices"}
    assert set(typing.get_args(api.TaskName)) == set(TASKS)
