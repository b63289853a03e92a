"""Grading in worker processes, under limits on CPU time and memory."""

import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from rfs_dist import EvaluationError
from rfs_dist.grading import GradingItem, worker_pool
from rfs_dist.grading.registry import COMPLETION_GRADERS
from rfs_dist.grading.worker_pool import AnswerPair, grade_pairs

WORKER = """
import os, signal, time
from rfs_dist.grading.worker_pool import serve_requests

def match_answer(answer, target):
    with open("calls", "a") as log:
        print(answer, file=log)
    if answer == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if answer == "pause":
        os.kill(os.getpid(), signal.SIGSTOP)
    if answer == "allocate":
        memory = b"x" * (400 << 20)
        time.sleep(60)
    while answer == "spin":
        pass
    return True, answer

serve_requests(match_answer)
"""


@pytest.fixture
def grade_answers(monkeypatch):
    Path("scripted_worker.py").write_text(WORKER)
    monkeypatch.syspath_prepend(Path().resolve())
    monkeypatch.setattr(worker_pool, "MAX_CPU_SECONDS", 0.5)
    monkeypatch.setattr(worker_pool, "MAX_MEMORY_BYTES", 300 << 20)
    return lambda *answers: grade_pairs(
        [AnswerPair(answer, "1") for answer in answers], lambda *_: None, "scripted_worker"
    )


def test_each_distinct_pair_is_graded_once(grade_answers):
    assert all(grade.correct for grade in grade_answers(*[str(n % 50) for n in range(500)]))
    assert sorted(map(int, Path("calls").read_text().split())) == list(range(50))


@pytest.mark.slow
def test_limit_affects_only_one_comparison(grade_answers):
    grades = grade_answers("a", "spin", "b", "allocate", "c")
    assert [grade.timed_out for grade in grades] == [False, True, False, True, False]
    assert [grade.correct for grade in grades] == [True, False, True, False, True]


@pytest.mark.slow
def test_a_pause_does_not_count_towards_the_limit(grade_answers):
    def resume_worker():
        while not (stopped := [p for p in psutil.Process().children() if p.status() == "stopped"]):
            time.sleep(0.02)
        time.sleep(3 * worker_pool.MAX_CPU_SECONDS)
        stopped[0].resume()

    threading.Thread(target=resume_worker, daemon=True).start()
    assert grade_answers("pause")[0].correct


def test_a_crash_is_an_error(grade_answers):
    with pytest.raises(EvaluationError, match="exited with status -9"):
        grade_answers(*map(str, range(40)), "crash")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["math", "boxed"])
def test_answer_equal_to_the_target_is_not_evaluated(name, monkeypatch):
    monkeypatch.setattr(worker_pool, "MAX_CPU_SECONDS", 1)
    text, targets = r"\boxed{2^{2^{34}}}", ["2^{2^{34}}", "7"]
    equal, other = COMPLETION_GRADERS[name].grade(
        [GradingItem(text, text, target) for target in targets]
    )
    assert equal.correct and not other.correct


@pytest.mark.slow
def test_no_grader_imports_torch():
    modules = "rfs_dist.evaluation.offline_grading, rfs_dist.grading.equivalence"
    modules += ", rfs_dist.grading.book_grader"
    code = f"import sys, {modules}; rfs_dist.grading.book_grader.match_answer('x', 'y')"
    subprocess.run([sys.executable, "-c", f"{code}; sys.exit('torch' in sys.modules)"], check=True)
