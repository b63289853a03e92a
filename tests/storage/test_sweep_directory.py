import shutil
from pathlib import Path

import pytest
import torch

from rfs_dist import EvaluationError, compare, evaluate, evaluate_sweep, load_result
from rfs_dist.data.sources import SAMPLE_DIRECTORY
from rfs_dist.evaluation.dispatcher import Dispatcher
from rfs_dist.reporting.report import write_report
from rfs_dist.storage.run_files import RunIndex
from tests.support.models import build_book_model
from tests.support.processes import run_cli


@pytest.mark.slow
def test_sweep_is_extended_across_commands(book_dir, capsys):
    def save_checkpoint(name, seed):
        Path(name).parent.mkdir(exist_ok=True)
        torch.save(build_book_model(seed=seed).state_dict(), name)

    def run_sweep(*models, scored_count, **flags):
        job = {"which_model": "base", "local_dir": book_dir, "data": "sample", "limit": 1}
        results = evaluate_sweep(models, output="out", **job, **flags)
        assert capsys.readouterr().err.count("Scoring on") == scored_count
        return results

    def list_saved_models():
        directories = RunIndex(Path("out")).list_finished_runs()
        return [load_result(directory).model["name"] for directory in directories]

    save_checkpoint("a/step50.pth", 1)
    run_sweep("a/*.pth", scored_count=1)
    save_checkpoint("a/step100.pth", 2)
    save_checkpoint("zero.pth", 3)
    run_sweep("zero.pth", "a/*.pth", scored_count=2)
    assert list_saved_models() == ["zero", "step50", "step100"]
    Path("a/step50.pth").unlink()
    run_sweep("a/*.pth", scored_count=0)
    save_checkpoint("b/step100.pth", 4)
    assert list(run_sweep("a/*.pth", "b/*.pth", scored_count=1)) == ["a-step100", "b-step100"]
    run_ids = set()
    for seed in (5, 6):
        save_checkpoint("last.pth", seed)
        run_ids.add(run_sweep("last.pth", scored_count=1)["last"].run_id)
    assert list_saved_models() == ["zero", "step50", "step100", "b-step100", "last", "last"]
    assert run_ids == {load_result(f"out/{name}").run_id for name in ("last", "last.2")}
    [error] = run_sweep("last.pth", scored_count=0, shots=1).values()
    assert isinstance(error, EvaluationError) and "differs in: shots" in str(error)


@pytest.mark.slow
def test_default_directories_do_not_make_their_parent_a_sweep(book_dir):
    arguments = ["--local_dir", book_dir, "--which_model", "base", "--data", "sample", "--limit", 1]
    run_cli(*arguments, "--model", book_dir / "*.pth")
    run_cli(*arguments, "--shots", 1, "--output", "runs")
    assert load_result("runs").settings["shots"] == 1


def get_reported_order(*directories):
    write_report(list(map(Path, directories)), Path("report.csv"))
    return [line.split(",")[0] for line in Path("report.csv").read_text().splitlines()[1:]]


@pytest.mark.slow
def test_report_order_follows_checkpoint_names(book_dir):
    for seed, name in enumerate(["base", "step100", "step200", "step1000"]):
        torch.save(build_book_model(seed=seed).state_dict(), f"{name}.pth")
    kwargs = {
        "which_model": "base",
        "local_dir": book_dir,
        "data": "sample",
        "subsets": "astronomy",
    }
    run_cli(*(f"--{name}={value}" for name, value in kwargs.items()), "--model", "step*00.pth")
    steps = ["step100", "step200", "step1000"]
    assert get_reported_order(*sorted(Path("runs").iterdir())) == steps

    for command in (["step1000.pth"], ["step100.pth", "step200.pth"], ["base.pth", "step200.pth"]):
        evaluate_sweep(command, output="extended", **kwargs)
    assert get_reported_order("extended") == ["base", *steps]
    assert list(compare("extended").checkpoints) == ["base", *steps]

    Path("best.pth").symlink_to("step1000.pth")
    evaluate_sweep(["best.pth", "step*.pth"], output="linked", **kwargs)
    assert get_reported_order("linked") == [*steps[:2], "best"]


@pytest.mark.slow
def test_interrupted_sweep_keeps_its_order_and_reports_unfinished_runs(book_dir, monkeypatch):
    names = ["pretrained.pth", "finetuned.pth", "merged.pth"]
    original_function = Dispatcher.run_scoring
    for seed, name in enumerate(names):
        torch.save(build_book_model(seed=seed).state_dict(), name)

    def interrupt_third_run(*args):
        if Path("out/merged").exists():
            raise KeyboardInterrupt
        return original_function(*args)

    monkeypatch.setattr(Dispatcher, "run_scoring", interrupt_third_run)
    with pytest.raises(KeyboardInterrupt):
        evaluate_sweep(names, which_model="base", local_dir=book_dir, data="sample", output="out")
    assert list(compare("out").checkpoints) == ["pretrained", "finetuned"]
    for command in ("compare", "report"):
        assert "out/merged is unfinished" in run_cli(command, "out").err


@pytest.mark.slow
def test_changed_shots_make_runs_incomparable(book_dir):
    data_directory = Path(shutil.copytree(SAMPLE_DIRECTORY, "data"))
    kwargs = {
        "which_model": "base",
        "local_dir": book_dir,
        "data": data_directory,
        "shots": 1,
        "limit": 1,
    }
    first, _ = evaluate_sweep(book_dir / "*.pth", output="out", **kwargs).values()
    (data_directory / "dev.csv").write_text(
        (data_directory / "dev.csv").read_text().replace("?", "??")
    )
    assert "the header or shots before" in compare(first, evaluate(**kwargs)).verdict
    error, _ = evaluate_sweep(book_dir / "*.pth", output="out", **kwargs).values()
    assert "the questions used as shots" in str(error)
