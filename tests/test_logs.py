import logging

import pytest

from rfs_dist import evaluate
from rfs_dist.logs import get_main_rank_logger


@pytest.fixture
def package_logger():
    logger = logging.getLogger("rfs_dist")
    level = logger.level
    yield logger
    logger.setLevel(level)


def test_notices_go_to_stderr_until_the_level_is_raised(fake_backend, package_logger, capsys):
    evaluate(data="sample", output="first")
    assert "Saved in first" in capsys.readouterr().err
    package_logger.setLevel(logging.WARNING)
    evaluate(data="sample", output="second")
    assert capsys.readouterr() == ("", "")


def test_a_caller_can_route_notices(fake_backend, package_logger, monkeypatch, capsys, tmp_path):
    handler = logging.FileHandler(tmp_path / "log")
    monkeypatch.setattr(package_logger, "handlers", [handler])
    evaluate(data="sample", output="out")
    handler.close()
    assert "Saved in out" in (tmp_path / "log").read_text() and capsys.readouterr().err == ""


def test_only_the_main_rank_logs_and_control_characters_are_escaped(capsys):
    for is_main in (True, False):
        get_main_rank_logger("rfs_dist.test", is_main).error("%s \x1b[2J", is_main)
    assert capsys.readouterr().err == "True \\x1b[2J\n"
