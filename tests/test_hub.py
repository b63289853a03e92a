"""Downloads from a mock hub: revisions, pinning, the cache, offline use and faults."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.errors import OfflineModeIsEnabled

from rfs_dist import evaluate, load_result
from rfs_dist.hub import Repository, write_cache_entry
from rfs_dist.models.book import BOOK_REPOSITORY
from tests.support.inputs import get_sample_scores
from tests.support.models import build_book_model, convert_to_transformers
from tests.support.processes import NO_BACKOFF_COMMAND, Process, find_free_port, run_cli

FLAGS = {"data": "sample", "limit": 2}


@pytest.fixture
def model_directory(pretrained_dir):
    return Path(shutil.copytree(pretrained_dir, "model"))


def test_concurrent_writers_leave_one_complete_cache_entry(tmp_path):
    path = tmp_path / "cache" / "entry"
    texts = [letter * 100_000 for letter in "abcdefgh"]

    def write_and_read(text):
        write_cache_entry(path, text)
        return path.read_text()

    with ThreadPoolExecutor(len(texts)) as executor:
        assert set(executor.map(write_and_read, texts * 5)) <= set(texts)
    assert list(path.parent.iterdir()) == [path]


def test_offline_uses_the_commit_that_any_tool_fetched_last(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    cache_directory = tmp_path / "hub/models--lab--tiny"
    client_ref, snapshots = cache_directory / "refs/main", cache_directory / "snapshots"
    old_commit, new_commit = "b" * 40, "a" * 40
    for directory in (client_ref.parent, snapshots / old_commit, snapshots / new_commit):
        directory.mkdir(parents=True)

    def resolve_main(hub_commit):
        def get_repo_info(*_, **__):
            if hub_commit is None:
                raise OfflineModeIsEnabled
            return huggingface_hub.ModelInfo(id="lab/tiny", sha=hub_commit)

        monkeypatch.setattr(huggingface_hub, "repo_info", get_repo_info)
        return Repository("lab/tiny", "model").resolve_commit(False).revision

    client_ref.write_text(old_commit)
    assert resolve_main(None) == old_commit
    assert resolve_main(new_commit) == resolve_main(None) == new_commit
    assert client_ref.read_text() == new_commit  # so a copy of the hub cache alone works offline
    client_ref.write_text(old_commit)  # another tool has fetched since
    assert resolve_main(None) == old_commit


@pytest.mark.slow
def test_revisions_and_download_only(hub, pretrained_dir, model_directory):
    convert_to_transformers(build_book_model(seed=3)).save_pretrained(model_directory)
    (model_directory / "pytorch_model.bin").write_text(
        "the same weights again, which must not be fetched"
    )
    os.utime(model_directory / "pytorch_model.bin", (0, 0))
    hub.publish("lab/tiny", pretrained_dir)
    hub.publish("lab/tiny", model_directory.resolve(), revision="step2")
    arguments = ["--model", "lab/tiny", "--revision", "step2", "--data", "sample", "--limit", 2]
    run_cli(*arguments, "--download_only", env=hub.environment)
    assert "pytorch_model.bin" not in hub.get_downloaded_files()
    assert not Path("runs").exists()

    hub.requests.clear()
    run_cli(*arguments, "--output", "out", env=hub.environment)
    assert hub.requests == []
    assert get_sample_scores(load_result("out")) == get_sample_scores(
        evaluate(model_directory, **FLAGS)
    )
    assert (
        "no revision 'step9'"
        in run_cli(
            *arguments, "--revision", "step9", status=1, env=hub.environment
        ).get_error_line()
    )


@pytest.mark.slow
def test_new_commit_is_fetched_and_an_unreachable_hub_uses_the_cache(
    hub, pretrained_dir, model_directory
):
    convert_to_transformers(build_book_model(seed=3)).save_pretrained(model_directory)
    arguments = ["--model", "lab/tiny", "--data", "sample", "--limit", 2]
    for directory in (pretrained_dir, model_directory.resolve()):
        hub.publish("lab/tiny", directory)
        run_cli(*arguments, "--output", directory.name + "-run", env=hub.environment)
    assert get_sample_scores(load_result("model-run")) == get_sample_scores(
        evaluate(model_directory, **FLAGS)
    )
    unreachable_environment = {
        **hub.environment,
        "HF_ENDPOINT": f"http://127.0.0.1:{find_free_port()}",
    }
    assert (
        "finished already"
        in run_cli(*arguments, "--output", "model-run", env=unreachable_environment).err
    )


@pytest.mark.slow
@pytest.mark.parametrize("fault", [3.5, 401, 503])
def test_slow_or_failing_hub_never_yields_a_stale_commit(
    fault, hub, pretrained_dir, model_directory
):
    arguments = ["--model", "lab/tiny", "--data", "sample", "--limit", 1]
    hub.publish("lab/tiny", pretrained_dir)
    run_cli(*arguments, env=hub.environment)
    convert_to_transformers(build_book_model(seed=3)).save_pretrained(model_directory)
    hub.publish("lab/tiny", model_directory.resolve(), commit="b" * 40)
    hub.api_fault = fault
    if fault == 3.5:
        assert "tiny@bbbbbbb" in run_cli(*arguments, env=hub.environment).err
    else:
        failed = run_cli(*arguments, status=1, env=hub.environment)
        assert "HF_HUB_OFFLINE=1" in failed.get_error_line() and str(fault) in failed.err


@pytest.mark.slow
def test_timeouts_beyond_a_sockets_limit_are_capped(hub, pretrained_dir):
    hub.publish("lab/tiny", pretrained_dir)
    timeouts = dict.fromkeys(["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"], "1500000000")
    run_cli(
        "--model", "lab/tiny", "--data=sample", "--download_only", env=hub.environment | timeouts
    )
    assert "model.safetensors" in hub.get_downloaded_files()


@pytest.mark.slow
def test_a_pinned_commit_is_loaded_whatever_was_fetched_since(hub, pretrained_dir, model_directory):
    arguments = ["--model", "lab/tiny", "--data", "sample", "--limit", 2]
    hub.publish("lab/tiny", pretrained_dir, commit="a" * 40)
    run_cli(*arguments, "--download_only", env=hub.environment)
    convert_to_transformers(build_book_model(seed=3)).save_pretrained(model_directory)
    hub.publish("lab/tiny", model_directory.resolve(), commit="b" * 40)
    download_script = "import huggingface_hub as hub; hub.snapshot_download('lab/tiny')"
    Process(sys.executable, "-c", download_script, env=hub.environment).wait_for_exit()
    assert "tiny@aaaaaaa" in run_cli(*arguments, "--output", "out", env=hub.environment).err
    result = load_result("out")
    assert "a" * 40 in result.model["source"]
    assert get_sample_scores(result) == get_sample_scores(evaluate(pretrained_dir, **FLAGS))


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--model", "--data"])
def test_a_password_in_the_hubs_address_is_never_shown(flag, hub, book_dir):
    address = hub.environment["HF_ENDPOINT"].replace("//", "//me:hunter2@")
    offline_environment = hub.environment | {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "1"}
    failed = run_cli(
        "--local_dir",
        book_dir,
        "--data=sample",
        flag,
        "lab/none",
        status=1,
        env=offline_environment,
    )
    assert "//127.0.0.1" in failed.get_error_line() and "hunter2" not in failed.err


@pytest.mark.slow
def test_newer_weights_on_the_hub_are_not_hidden_by_old_ones(hub, model_directory):
    newer_model = convert_to_transformers(build_book_model(seed=3))
    torch.save(newer_model.state_dict(), model_directory / "pytorch_model.bin")
    hub.publish("lab/tiny", model_directory.resolve())
    failed = run_cli("--model", "lab/tiny", "--data", "sample", status=1, env=hub.environment)
    assert "two different sets of weights" in failed.get_error_line()


@pytest.mark.slow
def test_files_missing_from_a_partial_cache_are_fetched(hub, model_directory):
    (model_directory / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    hub.publish("lab/tiny", model_directory.resolve())
    partial_download = "hub.snapshot_download('lab/tiny', ignore_patterns='*.jinja')"
    download_script = f"import huggingface_hub as hub; {partial_download}"
    Process(sys.executable, "-c", download_script, env=hub.environment).wait_for_exit()
    run_cli(
        "--model", "lab/tiny", "--data", "sample", "--chat", "--show_prompt", env=hub.environment
    )
    assert "chat_template.jinja" in hub.get_downloaded_files()


@pytest.mark.slow
@pytest.mark.parametrize(
    "faults",
    [["truncate"], [429], ["truncate"] * 50, [429] * 50],
    ids=lambda faults: f"{faults[0]}x{len(faults)}",
)
def test_faulty_download_succeeds_or_reports_one_error(faults, hub, book_dir):
    hub.publish(BOOK_REPOSITORY, book_dir)
    hub.faults["qwen3-0.6B-base.pth"] = list(faults)
    arguments = ["--data", "sample", "--output", "out"]
    first_attempt = Process(*NO_BACKOFF_COMMAND, *arguments, env=hub.environment).wait_for_exit(
        None
    )
    assert hub.get_downloaded_files().count("qwen3-0.6B-base.pth") >= 1
    if first_attempt.returncode:
        assert f"Could not get {BOOK_REPOSITORY}" in first_attempt.get_error_line()
        hub.faults.clear()
        run_cli(*arguments, env=hub.environment)
    assert get_sample_scores(load_result("out")) == get_sample_scores(
        evaluate(local_dir=book_dir, data="sample")
    )
