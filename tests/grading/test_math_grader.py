"""The `math` grader's extraction and comparison of answers."""

import json
from pathlib import Path

import pytest

from rfs_dist.grading import GradingItem
from rfs_dist.grading.registry import COMPLETION_GRADERS
from rfs_dist.reasoning import find_answer_span

EQUAL = [
    (r"\$70\text{k}", "70000"),
    ("75\\text{\u00a2}", "75"),
    (r"\$5", "5 dollars"),
    (r"\$1,250.50", "1250.5"),
    (r"\$70k", "70000"),
    (r"\$1.5M", "1,500,000"),
    ("70k", "70000"),
    ("3,5", "3.5"),
    (r"0,125\text{ kg}", "0.125"),
    (r"\text{one hundred and twenty-five}", "125"),
    ("a+b=5", "5"),
    ("3+2=5", "5"),
    (r"x^2+\frac{1}{x^2}=7", "7"),
    ("250", "250 g"),
    (r"18\,\Omega", "18"),
    (r"\textbf{(B)}\ 12", "12"),
    (r"\text{The maximum is } 5", "5"),
    (r"{10 \choose 3}", "120"),
    (r"\frac{\pi}{2}+2k\pi, k\in\mathbb{Z}", r"2k\pi+\pi/2"),
    ("\u22125", "-5"),
    ("\uff14\uff12", "42"),
    ("2\u00b2", "4"),
    ("1\u00bd", "1.5"),
    ("2\u221a3", r"\sqrt{12}"),
    ("sqrt(2)/2", r"\frac{1}{\sqrt2}"),
    ("2^10", "1024"),
    ("1e-9", "0.000000001"),
    ("1 1/2", r"\frac32"),
    (r"-1\frac{1}{2}", "-1.5"),
    (r"2\frac{\pi}{3}", r"\frac{2\pi}{3}"),
    (r"0.\overline{3}", "1/3"),
    (r"0.1\overline{6}", "1/6"),
    ("0.333333", r"\frac13"),
    ("0.3", "0.30000000000000004"),
    (r"1\,000\,000", "10^6"),
    (r"1.5\text{ million}", "1,500,000"),
    (r"25\%", "0.25"),
    (r"10\%", "10"),
    ("62.5", "62.5%"),
    (r"\frac{\pi}{2}", r"90^\circ"),
    (r"\sin 30^\circ", "0.5"),
    (r"5\text{ centimeters}", r"5\,\mathrm{cm}"),
    ("18 dollars", "18"),
    (r"60\text{ km/h}", "60"),
    (r"3\text{ m/s}^2", "3"),
    (r"12^{\text{th}}\text{ grade}", "12"),
    (r"4\pi\text{ square units}", r"4\pi"),
    ("five", "5"),
    ("5\u4e2a", "5"),
    (r"4:30\text{ p.m.}", "4:30 PM"),
    ("3:4", r"\frac34"),
    ("4210", "4210_5"),
    (r"52_{8}", "52_8"),
    ("n^2+n", "n(n+1)"),
    ("2da", "2ad"),
    ("ba", "ab"),
    ("c b a", "abc"),
    (r"\frac{n}{2}", r"\frac{N}{2}"),
    (r"\lceil n/2 \rceil", r"\lfloor \frac{n+1}{2} \rfloor"),
    (r"\log_2 8", "3"),
    (r"\sin^2 x+\cos^2 x", "1"),
    (r"\frac{\cos x}{\sin x}", r"\cot x"),
    (r"\sqrt{3+2\sqrt2}", r"1+\sqrt2"),
    (r"2\ln x", r"\ln(x^2)"),
    (r"e^{i\pi}", "-1"),
    (r"\sqrt{3+2\sqrt2}-1-\sqrt2", "0"),
    (r"\binom{5}{2}", "10"),
    (r"\sqrt[3]{8}", "2"),
    (r"\sqrt[3]{-8}", "-2"),
    (r"2\mathrm{i}", "2i"),
    (r"\frac{\ln 2}{\ln 3}", r"\log_3 2"),
    (r"\sin 2\theta", r"2\sin\theta\cos\theta"),
    ("|x|", r"\sqrt{x^2}"),
    (r"\infty", r"+\infty"),
    (r"x \ge 2", r"[2,\infty)"),
    (r"(1,3]", r"1 < x \le 3"),
    (r"x<1 \text{ or } x>3", r"(-\infty,1)\cup(3,\infty)"),
    (r"\{x \mid x > 0\}", r"(0,\infty)"),
    (r"x \neq 2", r"(-\infty,2)\cup(2,\infty)"),
    (r"\mathbb{R}", r"(-\infty,\infty)"),
    (r"(0,36)\setminus\{9\}", r"(0,9)\cup(9,36)"),
    (r"2 \le k", r"k \geqslant 2"),
    (r"a + b > 1", "1 < b + a"),
    (r"\emptyset", r"\{\}"),
    ("2x-4y+6=0", "x-2y+3=0"),
    ("2x - y = -3", "y=2x+3"),
    ("f(x)=x^2", "f(n)=n^2"),
    ("x=1, y=2", "(1,2)"),
    ("(x,y)=(1,2)", "(1,2)"),
    (r"x=\frac13=0.33", "1/3"),
    (r"\sqrt2 \approx 1.41", r"\sqrt{2}"),
    (r"x_1=3, x_2=2", "2,3"),
    (r"\text{Area} = 12", "12"),
    ("(3,4),(1,2)", "(1,2),(3,4)"),
    ("(1,234)", "(1, 234)"),
    (r"(\pm 1, 0)", "(1,0),(-1,0)"),
    (r"\langle 1,2 \rangle", "(1,2)"),
    ("(1,2,3)", r"\begin{pmatrix}1\\2\\3\end{pmatrix}"),
    (r"\frac12\begin{pmatrix}2\\4\end{pmatrix}", r"\begin{pmatrix}1\\2\end{pmatrix}"),
    (r"\textbf{(B)}\ x = 7", r"\text{(B)}"),
    (r"\text{an ellipse}", "Ellipse"),
    (r"\text{New York}", "new york"),
    (r"\mathbf{42}", "42"),
    (r"\text{42}", "42"),
    (r"\text{Yes}", "yes"),
    (r"\text{No}", "no"),
    ("\u041c\u043e\u0441\u043a\u0432\u0430", "\u043c\u043e\u0441\u043a\u0432\u0430"),
]
UNEQUAL = [
    ("1,2", r"\frac{6}{5}"),
    (r"\$5", "5 cents"),
    (r"\$70k", "70"),
    ("70000", "70k"),
    ("3.5", "3,5"),
    ("1,500", "1.5"),
    ("2x+1=5", "5"),
    ("3x=12", "12"),
    (r"\frac{M}{m}", r"\frac{m}{M}"),
    ("2r", "R+r"),
    ("60 km/h", r"60 \text{ m/s}"),
    (r"5\text{ cm}^2", r"5\text{ cm}^3"),
    ("x^2-3x+2=0", "0"),
    ("2024-05-03", "2024-03-05"),
    ("seat", "east"),
    ("BCA", "ABC"),
    ("10^{-30}", r"2\cdot10^{-30}"),
    ("0.0000001", "0"),
    (r"\pi\cdot10^{-20}", r"\sqrt2\cdot10^{-20}"),
    ("2^{1009}+1", "2^{1009}"),
    ("0.33", "1/3"),
    ("3.14", r"\pi"),
    ("1000000.4", "1000000"),
    ("2\u00b2", "22"),
    ("2 3", "6"),
    ("2 3", "23"),
    ("6", "6m"),
    ("2", "2ab"),
    ("2", r"2\mathrm{i}"),
    ("3", "3h"),
    (r"5\text{ m}", r"5\text{ cm}"),
    (r"5\text{ million}", "5"),
    (r"5\text{ or more}", "5"),
    (r"5 \text{ or } 6", "5"),
    (r"4:30\text{ a.m.}", r"4:30\text{ p.m.}"),
    ("2:15", "4:30"),
    ("52_9", "52_8"),
    ("x", "|x|"),
    ("r-R", "R-r"),
    ("y=5", "x=5"),
    ("0", "x+y=0"),
    ("x=2, y=1", "x=1, y=2"),
    ("x=2, y=1", "(1,2)"),
    ("y=1, x=2", "(1,2)"),
    ("(1,2)", r"\{1,2\}"),
    (r"\{1,2\}", "(1,2)"),
    ("[5,2]", "(5,2)"),
    ("x>2", r"[2,\infty)"),
    ("x>2", r"x \ge 2"),
    ("x>2", "2"),
    ("1<x<2", r"\{1,2\}"),
    ("x^2+y^2=-1", "x^2+y^2=-2"),
    ("1/0", "2/0"),
    (r"\infty", r"-\infty"),
    (r"\lfloor n/2 \rfloor", r"\lceil n/2 \rceil"),
    (r"\lfloor n/2 \rfloor", "n/2"),
    ("(-1)^n", "1"),
    (r"\text{(A), (B)}", r"\text{(A)}"),
    (r"\text{not even}", r"\text{even}"),
    (r"\begin{pmatrix}1&2\end{pmatrix}", r"\begin{pmatrix}1\\2\end{pmatrix}"),
    ("5)", "5 + 1"),
    ("5 + ", "5"),
    (r"5 \foo 3", "5"),
    ("5!", "5"),
    ("x_1", "x_2"),
    ("1, 234", "1234"),
    ("1,2,3", "1,2"),
    ("2^{x}", "2x"),
]
COMPLETIONS = [
    ("Profit = $200k - $130k = $70k", "70000", True),
    ("So the largest integer is $n + 2 = 25$.", "25", True),
    ("So Tom's age is 2x = 2 * 12 = 24.", "24", True),
    ("The equation is $2x + 1 = 5$.", "5", False),
    ("He made a profit of $70k.", "70000", True),
    ("It is worth 2 trillion.", "2000000000000", True),
    ("She has eighteen eggs left.", "18", True),
    ("She works for three months.", "3", True),
    ("From 16 - 3 we go on. The answer is forty-two eggs.", "42", True),
    ("There are two thousand three hundred and five.", "2305", True),
    ("So 5 is the sum of the two numbers.", "5", True),
    ("She ate two thirds.", "2", False),
    ("She ate three fifths.", "3", False),
    ("She ate two and a half.", "2", False),
    ("She ate three and a half.", "3.5", True),
    ("She ate two thirds.", "2/3", True),
    ("It is one half.", "0.5", True),
    ("The answer is three point one four.", "3.14", True),
    ("It is worth two and a half million.", "2500000", True),
    ("It is worth five million.", "5000000", True),
    ("She meets two fifth graders.", "2/5", False),
    ("She had 5 apples. So three are left.", "5", False),
    ("She had 5 apples. So three are left.", "3", True),
    ("We get 5. So that is the sum of the two numbers.", "5", True),
    ("We get 5. Thus one can stop here.", "5", True),
    ("It costs 75 cents, or $0.75.", "0.75", True),
    ("Die Antwort ist 3,5", "3.5", True),
    ("Die Antwort ist 3,5", "5", False),
    ("The answer is 18.\n\nQ: And 5 and 3?\nA: The answer is 8.", "18", True),
    ('{"answer": 18}', "18", True),
    (r'{"answer": "\\frac{14}{3}"}', r"\frac{14}{3}", True),
    ("**Answer: She pays $64 for 16 glasses.**", "64", True),
    ("The answer is approximately 18, since there are 9 eggs.", "18", True),
    ("He is **45 miles** from home after those 4 hours.", "45", True),
    ("Answer: 18 dollars\n\nExplanation: she sells 9 eggs at $2 each.", "18", True),
    ("Here is the answer:\n\n1. Eggs left: 9\n2. Income: $18", "18", True),
    ("**Final Answer:**\n- 18", "-18", False),
    ("The answer is `18` (9 x 2).</s>", "18", True),
    ("The answer is 36\u03c0 square units.", "36", False),
    ("The answer is 36\u03c0 square units.", r"36\pi", True),
    ("So the polynomial is x^2 + 1.", "1+x^2", True),
    ("So the point is (3, 4).", "(3,4)", True),
    ("The answer is not 18.", "18", False),
    ("It could be 17 or 18.", "18", False),
    ("The answer is 5 km.", "5 cm", False),
    ("The answer is no, because 91 = 7 * 13.", "No", True),
    ("She earns 9 * 2 = $18 a day.", "18", True),
    ("It costs $5 and $6, so $1,011.50 in all.", "1011.5", True),
    ("The change is -$5.", "-5", True),
    ("So we get 10-7", "-7", False),
    ("The area is 12 cm^2.", "12", True),
    ("The answer is 48 because 6 rows hold 8.", "48", True),
    ("**Final answer:** 7\n\nLet me know if you want 2 more.", "7", True),
    ("The answer is 5 or 6.", "6", False),
    ("Answer: 3 pens cost 6 dollars.\nSo one costs 2.", "2", True),
    ("6 * 7 = 42\n#### 42\n\nQuestion: And 3 more?\nAnswer: 45", "42", True),
    ("#### 2. Add them\nThat makes 9.", "9", True),
    ("<answer> 3/4 </answer> after 2 steps", "0.75", True),
    ('{"answer": "12", "steps": 3}', "12", True),
    (r"Therefore $x = \frac{\sqrt{3}}{2}$ solves it for $x$.", r"\frac{\sqrt3}{2}", True),
    ("The roots are 2 and 3.", "3,2", True),
    ("The capital of France is **Paris**.", "Paris", True),
    ("It is not Paris.", "Paris", False),
    (r"The minimum is \boxed{2} and the maximum is \boxed{5}.", "2,5", True),
    (r"With width \boxed{3}, the area is \boxed{12}.", "12", True),
    (r"\boxed{2} or \boxed{3}", "3", False),
    (r"$\boxed{\frac12}$ or $\boxed{0.5}$", "1/2", True),
    (r"\boxed{2}. Wait, that is wrong: \boxed{3}", "2,3", False),
    (r"\boxed{7}, in the form \boxed{ANSWER}", "7", True),
    (r"\boxed{\boxed{7}}", "7", True),
    (r"So $\boxed 7$.", r"Hence $\boxed{7}$.", True),
]
QUESTIONS = [
    ("How many cows are there?", "There are 12 cows and 18 chickens.", "12", True),
    ("How many cows are there?", "Answer: 12 chickens and 18 cows.", "12", False),
    ("How many cows are there?", "**Answer:**\n- Cows: 18\n- Chickens: 12", "12", False),
    ("How many eggs does she have?", "She found 20 eggs and now has 35.", "35", True),
    ("Amy and Ben differ. How old is Ben?", "Ben is 24 years old and Amy is 8.", "8", False),
    ("Amy and Ben share. What has Ben left?", "Ben gave 5 to Amy, so he has 8.", "8", True),
    ("How much does she pay?", "So she pays $60 after a $20 discount.", "60", True),
    ("How much does she pay?", "After a $20 discount, she pays $60.", "60", True),
    ("How much does she pay?", "She pays $60.\n\nCheck: 60 / 0.75 = 80", "60", True),
    ("How much does she make a day?", "She makes $18 per day, or $126 per week.", "18", True),
    ("How many hours does it take?", "It takes 2 hours and 30 minutes.", "2.5", True),
    ("How many hours does it take?", "The answer is 2 hours 40 minutes.", "2", False),
    ("How many hours does it take?", "He needs 2 and a half hours.", "2", False),
    ("What is the temperature?", "It is 7 degrees below zero.", "-7", True),
    ("What is the temperature?", "5 - 12 = -7, so it is -17 degrees.", "-7", False),
    ("What is the probability?", "The probability is 3 out of 8.", "3/8", True),
    ("What is the probability?", r"\boxed{0.375\%}", "3/8", False),
    ("What percent is it?", r"\boxed{0.5\%}", "0.5", True),
    ("Solve for x.", "The solutions are x = -2 and x = 3.", "3", False),
    ("Solve for x.", "The solutions are:\n- x = 2\n- x = 3", "2, 3", True),
    ("Solve for x.", "$$\\boxed{x=-2}$$\n$$\\boxed{x=3}$$", "3", False),
    ("Find the remainder.", r"\boxed{2^{100} \equiv 376 \pmod{1000}}", "376", True),
    ("Find the remainder.", "\\boxed{376}\nWait. The correct answer is **876**.", "376", False),
    ("What is the cost, in millions?", r"\boxed{5 \text{ million}}", "5", True),
    ("What is the cost, in millions?", "It costs 5 million.", "5 million", True),
    ("What is the cost, in millions?", "It costs 5 million.", "5000000", True),
    ("What is the cost, in thousands?", r"\boxed{5 \text{ million}}", "5", False),
    ("Ann and Bob race. Who wins?", r"\boxed{\text{Bob wins the race}}", r"\text{Bob}", True),
    ("What is the cost, in millions?", "The answer is $5M.", "5", True),
    ("What is the cost, in millions?", "It costs five million.", "5", True),
    ("What is the cost in dollars?", "It costs 0.75 cents.", "0.75", False),
    ("What is the cost in dollars?", "The answer is 75 cents, or $0.75.", "0.75", True),
    ("How many cents is it?", "It costs 75 cents, or $0.75.", "75", True),
    ("How many minutes does it take?", "It takes 120 minutes, or 2 hours.", "120", True),
    ("How many minutes does it take?", r"\boxed{2 \text{ hours}}", "2", False),
    ("How many miles per hour is it?", "It is 60 mph.", "60", True),
    ("How many hours does she work in 4 weeks?", "She works 40 hours.", "40", True),
    ("How much profit did he make?", "He made a loss of $70,000.", "70000", False),
    ("How much profit did he make?", r"It is a loss of $\boxed{70}$.", "-70", True),
    ("How much profit did he make?", "He lost 5, and made a profit of $5.", "5", True),
    ("What was his profit or loss?", "He made a loss of $70.", "70", True),
    (r"Solve for $x$: $\sqrt{x} = 4$.", r"\boxed{x^2 = 16}", "16", False),
    ("If $x = 4$, what is $x^2$?", r"\boxed{x^2 = 16}", "16", True),
    ("If $x = 2$, find $2x + 1$.", r"\boxed{2x+1=5}", "5", True),
    ("Ann and Bob race. Who is faster?", "Therefore, **Bob is faster.**", "Bob", True),
    ("Ann and Bob race. Who is faster?", "Ann is faster. Bob takes longer.", "Bob", False),
    ("Ann and Bob work. Who earns the most?", "Bob earns the least.", "Bob", False),
    ("Ann and Bob race. Who wins?", "Ann wins the race.", "Bob", False),
    ("Ann and Bob race. Who wins?", "Bob does not win.", "Bob", False),
    ("Ann and Bob race. Who wins?", "Bob loses to Ann.", "Bob", False),
    ("Ann and Bob race. Who wins?", "Bob and Ann tie.", "Bob", False),
]


def grade_completions(pairs, is_truncated=False):
    spans = [find_answer_span(text) for text, _ in pairs]
    return COMPLETION_GRADERS["math"].grade(
        [
            GradingItem(text, text[span.start : span.end], target, is_truncated=is_truncated)
            for (text, target), span in zip(pairs, spans, strict=True)
        ]
    )


def grade_boxed_answers(pairs):
    return grade_completions([(rf"\boxed{{{answer}}}", target) for answer, target in pairs])


def find_misgraded_rows(path):
    rows = list(map(json.loads, path.read_text().splitlines()))
    grades = grade_completions([(row["completion"], row["answer"]) for row in rows])
    assert len(rows) > 100
    return [
        r for r, item in zip(rows, grades, strict=True) if item.correct != r["expected_correct"]
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pairs", "expected"), [(EQUAL, True), (UNEQUAL, False)], ids=["equal", "unequal"]
)
def test_answers_are_compared_by_value(pairs, expected):
    grades = zip(pairs, grade_boxed_answers(pairs), strict=True)
    assert [pair for pair, item in grades if item.correct != expected or item.timed_out] == []


def test_the_final_answer_is_extracted():
    grades = grade_completions([(text, target) for text, target, _ in COMPLETIONS])
    pairs = zip(COMPLETIONS, grades, strict=True)
    assert [(case, item.answer) for case, item in pairs if item.correct != case[2]] == []


def test_a_number_from_the_question_is_not_preferred():
    text = "She has 7 left out of 12."
    [result] = COMPLETION_GRADERS["math"].grade(
        [GradingItem(text, text, "7", "She eats 5 of 12. And now?")]
    )
    assert result.correct


def test_the_question_decides_how_an_answer_is_interpreted():
    items = [GradingItem(text, text, target, question) for question, text, target, _ in QUESTIONS]
    pairs = zip(QUESTIONS, COMPLETION_GRADERS["math"].grade(items), strict=True)
    assert [(case, grade.answer) for case, grade in pairs if grade.correct != case[3]] == []


def test_a_truncated_completion_must_state_its_answer():
    grades = grade_completions(
        [("Next we add 4", "4"), (r"\boxed{4}. To check", "4"), (r"\boxed{4", "4")], True
    )
    assert [item.answer for item in grades] == [None, "4", None]


def test_equivalent_wrong_answers_vote_together():
    groups = [["0.5", r"\frac{2}{4}", r"2^{-1}", "x=0.5"], [r"\sqrt8", r"2\sqrt2"], ["1,2", "2, 1"]]
    grades = iter(grade_boxed_answers([(answer, "9") for group in groups for answer in group]))
    votes = [{next(grades).normalized_answer for _ in group} for group in groups]
    assert list(map(len, votes)) == [1] * 3 and len(set().union(*votes)) == 3


@pytest.mark.slow
def test_labelled_cases(cases):
    assert find_misgraded_rows(cases / "generation/math_answers.jsonl") == []


@pytest.mark.slow
def test_real_replies(benchmarks):
    paths = (benchmarks / f"replies/{name}.jsonl" for name in ("math500", "olympiadbench"))
    labels = [row["expected_correct"] for path in paths for row in find_misgraded_rows(path)]
    assert labels.count(True) <= 10 and labels.count(False) <= 2


@pytest.mark.slow
def test_no_text_is_executed():
    calls = ["open('made','w')", "__import__('os').mkdir('made')", "exit(3)", "(1).__class__"]
    calls += [rf"\text{{{call}}}+x" for call in calls] + [rf"x_{{{call}}}" for call in calls]
    grades = grade_boxed_answers([(call, "1") for call in calls] + [("1", call) for call in calls])
    assert not any(item.correct for item in grades) and list(Path().iterdir()) == []


@pytest.mark.slow
def test_degenerate_text_is_graded_wrong():
    units = [
        "\\boxed{",
        "{",
        "$",
        "\\(",
        "1,",
        "9",
        "answer is ",
        "\\frac",
        "\\text{",
        " ",
        "\ud800",
    ]
    texts = [unit * 50_000 for unit in units] + [rf"\boxed{{{unit * 150}}}" for unit in units]
    texts += [rf"\boxed{{{'9' * 6000}}}", rf"\boxed{{0.\overline{{{'1' * 1900}}}}}"]
    assert not any(item.correct for item in grade_completions([(text, "7") for text in texts]))
    assert not any(item.correct for item in grade_completions([("7", text) for text in texts]))
