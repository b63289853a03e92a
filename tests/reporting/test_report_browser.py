"""Test a sweep's report in real browsers: layout, printing, search, sorting and history."""

import io
import re
from dataclasses import replace
from itertools import combinations

import pdfplumber
import pytest

from rfs_dist import report
from rfs_dist.tasks.mmlu import TASK
from tests.support.browsers import launch_chromium, launch_firefox
from tests.support.processes import wait_until
from tests.support.runs import build_letter_samples, save_samples

CHECKPOINT_NAME = (
    "qwen3-0.6B-rlvr-grpo-lr1e-5-kl0.02-rollouts8-with_a_format_reward_and_more-step{}"
)
QUESTION_TEXTS = {1: "What did \u00c9mile Durkheim\u2019s book say?", 2: "Is it Weber's, of 1922?"}


@pytest.fixture(scope="module")
def report_url(tmp_path_factory):
    """Return the report of a sweep whose middle checkpoint is best, because of one subject."""
    directory = tmp_path_factory.mktemp("sweep")
    for step, gain in ((0, 0), (100, 20), (200, 10)):
        rows = [
            (
                name,
                QUESTION_TEXTS.get(index, f"Question {index}?"),
                index < 4 + gain * (name == "virology"),
            )
            for name in TASK.subjects
            for index in range(24)
        ]
        samples = [replace(item, index=item.index % 24) for item in build_letter_samples(rows)]
        samples[0] = replace(samples[0], scores=[-11.33049, *samples[0].scores[1:]])
        samples[1:] = [replace(sample, truncated=step == 200) for sample in samples[1:]]
        save_samples(directory / CHECKPOINT_NAME.format(step), samples)
    return report(directory, output=directory / "report.html")[0].as_uri()


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def tab(request, tmp_path_factory):
    if request.param == "firefox":
        with launch_firefox(tmp_path_factory.mktemp("firefox")) as page:
            yield page
    else:
        with launch_chromium() as browser:
            yield browser.new_page()


@pytest.fixture
def page(tab, report_url):
    tab.goto("about:blank")
    tab.set_viewport_size({"width": 1280, "height": 800})
    tab.goto(report_url)
    return tab


def get_texts(page, selector):
    script = f"[...document.querySelectorAll({selector!r})].map(e => e.textContent)"
    return [" ".join(text.split()) for text in page.evaluate(script)]


@pytest.mark.slow
def test_best_checkpoint_and_changed_subject_are_named(page):
    [verdict], best = get_texts(page, "#verdict"), CHECKPOINT_NAME.format(100)
    assert verdict.startswith(f"{best} scores highest")
    assert "correction: virology (+83.3)." in verdict
    assert get_texts(page, "#summary h3")[1] == f"run B {best}"
    assert get_texts(page, "#subject-table .highlighted td:first-child") == ["virology"]
    assert "prompts were cut from the left" in get_texts(page, "#checkpoints tbody tr")[2]
    assert get_texts(page, "article td")[1].endswith("-11.330")
    assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")


@pytest.mark.slow
@pytest.mark.parametrize("width", [390, 800, 970, 1280])
def test_no_element_overflows_horizontally(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    # A browser window has a minimum width.
    page.evaluate(f"document.documentElement.style.width = '{width}px'")
    overflows = f"e.getBoundingClientRect().right > {width} || e.scrollWidth > e.clientWidth + 1"
    elements = "[...document.querySelectorAll('td, th, p, h2, h3, figure')]"
    assert page.evaluate(f"{elements}.filter(e => {overflows}).map(e => e.textContent)") == []


@pytest.mark.slow
def test_printed_report_is_complete_and_has_no_overlapping_text(page):
    rows = get_texts(page, "#subject-table tbody td:last-child")
    with pdfplumber.open(io.BytesIO(page.pdf(format="A4"))) as document:
        pdf_pages = [pdf_page.extract_words() for pdf_page in document.pages[:8]]
    words = [word["text"] for pdf_page in pdf_pages for word in pdf_page]
    assert all(words.count(name) >= 2 for name in TASK.subjects)  # in both charts
    assert words.count("4/24") == 113 and rows[-2] in words
    for pdf_page in pdf_pages:
        page_words = {word["text"] for word in pdf_page}
        assert "4/24" not in page_words or "(Holm)" in page_words  # the heading repeats
        assert max(word["x1"] for word in pdf_page) < 595 - 20
        horizontal_words = [
            word for word in pdf_page if word["upright"] and re.search(r"\w\w\w", word["text"])
        ]
        for a, b in combinations(horizontal_words, 2):
            x_overlap = min(a["x1"], b["x1"]) - max(a["x0"], b["x0"])
            y_overlap = min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])
            assert x_overlap < 2 or y_overlap < 2, (a, b)


@pytest.mark.slow
def test_filters_apply_after_back_navigation(page):
    page.select_option("#outcome", "gained")
    page.select_option("#subject", "virology")
    page.fill("#search", "question 2")
    expected = get_texts(page, "article .muted")
    assert expected == [f"virology {index}" for index in (12, 20, 21, 22, 23)]
    page.goto("about:blank")
    page.go_back()
    wait_until(lambda: get_texts(page, "article .muted") == expected, seconds=10)
    assert page.evaluate("document.getElementById('subject').value") == "virology"


@pytest.mark.slow
def test_search_matches_labels_and_ignores_accents_and_apostrophes(page):
    page.fill("#search", "world_religions 22")
    assert get_texts(page, "article .muted") == ["world_religions 22"]
    for query, text in (
        ("emile durkheim's", QUESTION_TEXTS[1]),
        ("WEBER\u2019S", QUESTION_TEXTS[2]),
    ):
        page.fill("#search", query)
        assert set(get_texts(page, "article p")) == {text}


@pytest.mark.slow
def test_table_sorts_in_both_directions(page):
    heading, names = "#subject-table th:nth-child(8) button", "#subject-table td:first-child"
    page.click(heading)
    assert get_texts(page, names)[-1] == "virology"
    page.click(heading)
    assert get_texts(page, names)[0] == "virology"


def compute_luminance(color):
    channels = [int(part) / 255 for part in re.findall(r"\d+", color)[:3]]
    linear = [x / 12.92 if x < 0.04045 else ((x + 0.055) / 1.055) ** 2.4 for x in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_sufficient_contrast(page, scheme):
    if not hasattr(page, "emulate_media"):
        pytest.skip("Firefox takes its theme from the system")
    page.emulate_media(color_scheme=scheme)
    pairs = page.evaluate("""[...document.querySelectorAll('td, th, p, a, span, text')].map(e => {
        let ancestor = e;
        const getBackground = () => getComputedStyle(ancestor).backgroundColor;
        while (getBackground() === 'rgba(0, 0, 0, 0)') ancestor = ancestor.parentElement;
        return [getComputedStyle(e)[e.tagName === 'text' ? 'fill' : 'color'], getBackground()];
    })""")
    assert (compute_luminance(pairs[0][1]) < 0.1) == (scheme == "dark")
    for pair in set(map(tuple, pairs)):
        dark, light = sorted(map(compute_luminance, pair))
        assert (light + 0.05) / (dark + 0.05) >= 4.5, pair
