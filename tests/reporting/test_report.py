import csv
import json
from pathlib import Path

import pytest

from rfs_dist import EvaluationError, evaluate
from rfs_dist.reporting.report import write_report
from tests.support.browsers import launch_chromium
from tests.support.processes import run_cli, snapshot_directory
from tests.support.runs import build_rows, save_letter_run

HTML_INJECTION = '</script><img src=x onerror="window.broken = 1"> <!-- {{ 7 * 7 }}'
SVG_INJECTION = "</text></svg><b>$x^$ 字"


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def open_report(browser):
    context = browser.new_context(offline=True, viewport={"width": 375, "height": 700})
    problems = []

    def open_report(*directories):
        write_report(directories, Path("report.html"))
        page = context.new_page()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on(
            "request",
            lambda request: request.url.startswith("file:") or problems.append(request.url),
        )
        page.goto(Path("report.html").resolve().as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        return page

    yield open_report
    context.close()
    assert problems == []


@pytest.mark.slow
def test_single_run_is_searchable_and_escapes_text(open_report):
    save_letter_run("run", [(SVG_INJECTION, HTML_INJECTION, True), *build_rows(120, range(30))])
    page = open_report(Path("run"))
    assert page.locator("article p").first.text_content() == HTML_INJECTION
    assert SVG_INJECTION in page.locator("#by-subject").text_content()
    assert page.locator("img, b").count() == 0
    assert page.locator("figure svg").count() == 4
    assert "-0.500" in page.locator("article").first.text_content()

    assert page.locator("article").count() == 50
    page.click("#more")
    assert page.locator("article").count() == 100
    page.select_option("#outcome", "right")
    assert page.locator("#count").text_content().startswith("31 of 121")
    page.fill("#search", "QUESTION 29?")
    assert page.locator("article p").all_text_contents() == ["Question 29?"]


@pytest.mark.slow
def test_two_runs_are_paired_in_argument_order(open_report):
    save_letter_run("tuned", build_rows(40, range(30)))
    save_letter_run("base", [*build_rows(40, range(10)), ("law", "Only here?", True)])
    page = open_report(Path("tuned"), Path("base"))
    assert "B is worse than A by 50.00 points" in page.locator("#verdict").text_content()
    page.select_option("#outcome", "lost")
    assert page.locator("#count").text_content().startswith("20 of 41")


@pytest.mark.slow
def test_sweep_curve_is_in_step_order(open_report):
    for step in (10, 2, 100):
        save_letter_run(f"sweep/step{step}", build_rows(20, range(step % 7)))
    page = open_report(Path("sweep"))
    labels = [text for text in page.locator("#curve text").all_text_contents() if "step" in text]
    assert labels == ["step2", "step10", "step100"]


@pytest.mark.slow
def test_baseline_stays_first_and_rows_count_shared_questions(open_report):
    for name, count, correct_count in (("zero", 20, 5), ("step1000", 78, 15), ("step50", 20, 9)):
        save_letter_run(name, build_rows(count, range(correct_count)))
    page = open_report(Path("zero"), Path("step1000"), Path("step50"))
    verdict = page.locator("#verdict").text_content()
    assert "step1000 is best, at 75.00%: 50.00 points above" in verdict
    cells = page.locator("#subject-table td").all_text_contents()
    assert [cells[index] for index in (1, 2, 5, 7)] == ["5/20", "25.00%", "75.00%", "* +50.00"]


def test_exports_escape_names():
    save_letter_run("run", [("=1+1", "Q", True), ("a|b <i>", "Q", False), *build_rows(4, range(1))])
    write_report([Path("run")], Path("subjects.csv"))
    with open("subjects.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["subject"], row["accuracy"]) for row in rows] == [
        ("'=1+1", "1.0"),
        ("a|b <i>", "0.0"),
        ("anatomy", "0.25"),
    ]
    write_report([Path("run")], Path("subjects.md"))
    assert r"a\|b \<i\>" in Path("subjects.md").read_text()
    with pytest.raises(EvaluationError, match="must end in"):
        write_report([Path("run")], Path("run/results.json"))


def test_single_run_is_reported_beside_a_directory_of_tasks():
    for directory, task in (
        ("both/mmlu", "mmlu"),
        ("both/mmlu_pro", "mmlu_pro"),
        ("alone", "mmlu"),
    ):
        save_letter_run(directory, build_rows(4, range(1)), task_name=task)
    paths = write_report([Path("both"), Path("alone")], Path("r.md"))
    assert {path.name: "alone" in path.read_text() for path in paths} == {
        "r-mmlu.md": True,
        "r-mmlu_pro.md": False,
    }
    with pytest.raises(EvaluationError, match="absent is not a run directory"):
        write_report([Path("both"), Path("absent")], Path("r.md"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "status"), [("out/results.json", 2), ("out/samples.jsonl", 2), ("q.csv", 1)]
)
def test_report_never_overwrites_run_data(name, status):
    Path("q.csv").write_text("Why?,x,y,A\n")
    save_letter_run("out", build_rows(4, range(1)))
    for _ in range(2):  # a report may overwrite an earlier report
        write_report([Path("out")], Path("table.csv"))
    original_files = snapshot_directory(".")
    assert "--output" in run_cli("report", "out", "--output", name, status=status).get_error_line()
    assert snapshot_directory(".") == original_files


@pytest.mark.slow
def test_completions_budgets_and_lengths_are_shown(book_dir, open_report):
    kwargs = {"local_dir": book_dir, "data": "sample", "limit": 1}
    reasoning_result = evaluate(think=[0, 6], output="a", **kwargs)
    evaluate(protocol="generate", max_new_tokens=6, temperature=1, repeats=2, output="b", **kwargs)
    page = open_report(Path("a"), Path("b"))
    assert page.locator("#budgets svg").count() == page.locator("#lengths svg").count() == 1
    assert page.locator(".completion p").count() == 15
    assert page.locator(".completion p").first.text_content() == reasoning_result.samples[0].thought
    page.select_option("#outcome", "unanswered")
    assert "run B: no answer; 6 tokens, at the limit" in page.locator("#questions").text_content()

    Path("q.jsonl").write_text(json.dumps({"question": "?", "answer": HTML_INJECTION}))
    evaluate(local_dir=book_dir, data="q.jsonl", max_new_tokens=3, output="c")
    assert HTML_INJECTION in open_report(Path("c")).locator("article .gold").text_content()
