from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from omnigrpo.core.example import Example
from omnigrpo.core.recipes.rewards import RewardSettings
from omnigrpo.core.rewards.formats import instruction
from omnigrpo.core.rewards.grader import Grader
from tests.support.data import seeded

OPTIONS = "Which animal?\nA. cat\nB. dog\nC. Sea lion\nGive a very brief answer."


@pytest.fixture(scope="module")
def graders():
    checks = ("exact", "choice", "math")
    made = {name: Grader(RewardSettings(weights={name: 1}, timeout_s=30), False) for name in checks}
    yield made
    for grader in made.values():
        grader.close()


def grade(grader, response, truth, question="?"):
    (result,) = grader.grade([response], Example("row", question, truth))
    assert not result.failed
    return result


def verdicts(graders, response, truth):
    return tuple(grade(graders[name], response, truth).correct for name in ("exact", "math"))


@pytest.mark.parametrize(
    ("answer", "truth"),
    [
        ("two", "2"),
        ("2", "Two"),
        ("twenty-one", "21"),
        ("minus three", "-3"),
        ("−1", "-1"),
        ("None", "0"),
        ("140°", "140.0"),
        ("140", r"140^\circ"),
        ("140 degrees", "140°"),
        ("6.0", "6米"),
        ("$5", "5.00"),
        ("3", "3 apples"),
        ("It is made of metal", "metal"),
        ("2 cubes and 1 ball, a total of 3", "3"),
        ("1,000", "1000"),
        ("1/2", "0.5"),
        (r"\dfrac{1}{2}", ".5"),
        ("½", "0.5"),
        ("50%", "50"),
        ("1e3", "1000"),
        ("9 cm²", "9 square centimeters"),
        (r"5\text{ cm}", "5cm"),
        ("**3**", "3"),
        ("３", "3"),
        ("Yes.", "true"),
        ("False", "no"),
        ("Yes, there is one.", "yes"),
        ("No, it is not.", "no"),
        (" RED ", "red"),
        ("a cube", "Cube"),
        ("grey", "gray"),
        ("The cube is red.", "red"),
        ("3 cubes", "3"),
        ("There are three red cubes.", "3"),
        ("x = 3", "3"),
        ("B. 8", "8"),
        ("2 + 1 = 3", "3"),
        (r"41,\! 250", "41250"),
        (r"41\,250", "41250"),
        (r"60\textnormal{ miles}", "60"),
        (r"\displaystyle \frac{1}{4}", "0.25"),
        (r"4\times10^{-3}", "0.004"),
        ("1.6×10⁻¹⁹", "1.6e-19"),
        ("[10,30, 40.0,60]", "[10, 30, 40, 60]"),
        ("∠MLK", r"\angle KLM"),
        ("No", "No, the lamp is not behind the sofa."),
        ("3, because the fourth is a shadow", "3"),
    ],
)
def test_the_same_answer_written_another_way_is_right(graders, answer, truth):
    assert verdicts(graders, f"<answer>{answer}</answer>", truth) == (True, True)


@pytest.mark.parametrize(
    ("answer", "truth"),
    [
        ("2√3", r"2\sqrt{3}"),
        ("2*sqrt(5)/5", r"\frac{2√{5}}{5}"),
        (r"9\pi", "9πcm^{2}"),
        ("√8", "2√2"),
        ("1.3333333333333333", "4/3"),
        ("0.333333", r"\frac{1}{3}"),
        ("50%", "0.5"),
        ("2:3", "2/3"),
        ("(x+1)^2", "x^2+2x+1"),
        ("2²", "4"),
        ("1½", "1.5"),
        ("3", "x = 3"),
        ("2, 1", r"\{1, 2\}"),
        (r"(\sqrt{4}, 1/2)", "(2, 0.5)"),
        (r"\sqrt{2} \cdot 10^{-9}", r"\frac{\sqrt{2}}{10^{9}}"),
        ("2**3", "8"),
    ],
)
def test_equivalent_expressions_are_right_for_math_only(graders, answer, truth):
    assert verdicts(graders, f"\\boxed{{{answer}}}", truth) == (False, True)


@pytest.mark.parametrize(
    ("answer", "truth"),
    [
        ("-1", "1"),
        ("1.5", "15"),
        ("1 5", "15"),
        ("1,5", "15"),
        ("27.1", "27"),
        ("0.33", "1/3"),
        ("2²", "22"),
        ("1000001", "1000000"),
        ("0.0000002", "0.0000001"),
        ("5 m", "5 cm"),
        ("5 cm", "5 cm²"),
        ("1/0", "0"),
        ("10", "10√2"),
        ("5√2", "5"),
        ("3 million", "3"),
        ("3 pi", "3"),
        ("3x", "3"),
        ("3!", "3"),
        ("4 + PE", "4"),
        ("not 3", "3"),
        ("it isn't 3", "3"),
        ("more than 3", "3"),
        ("at least 3", "3"),
        (r"x \geq 3", "3"),
        (r"\pm 3", "3"),
        ("x = 3, x = 4", "4"),
        ("3 = 4", "4"),
        ("two or three", "3"),
        ("3 to 4", "3"),
        ("yes no", "yes"),
        ("Yes, no", "yes"),
        ("yes or no", "no"),
        ("no idea", "no"),
        ("yes/no", "yes"),
        ("3 pears", "3 apples"),
        ("3", "3 million"),
        ("3 yes", "3"),
        ("HO2", "H2O"),
        ("3-5", "4-6"),
        ("2020-01-02", "2020-02-01"),
        ("1:15", "2:30"),
        (r"\{3, 4\}", "3"),
        ("(a) (b) (c)", "A"),
        ("red blue", "red"),
        ("not red", "red"),
        ("der", "red"),
        ("redder", "red"),
        ("", "0"),
        ("1.6×10^-19", "3.2×10^-19"),
        (r"\sqrt{2} \times 10^{-9}", r"\sqrt{3} \times 10^{-9}"),
        (r"\frac{\pi}{10^{8}}", r"\frac{1}{10^{8}}"),
        (r"2 \cdot 10^{-19} x", r"3 \cdot 10^{-19} x"),
        (r"\pi \cdot 10^{-9}", "0"),
        ("3, 1, 2", "1, 2, 3"),
        ("(2, 1)", "(1, 2)"),
        ("[1, 2)", "[1, 2]"),
        ("1, 2, 2", "1, 2"),
        ("[30, 10, 60, 40]", "[10, 30, 40, 60]"),
        (r"\angle LKM", r"\angle KLM"),
        (r"\overrightarrow{BA}", r"\overrightarrow{AB}"),
        ("Yes", "No, the lamp is not behind the sofa."),
        ("3 because of the shadow, or maybe 4", "3"),
        (".", "*"),
    ],
)
def test_a_different_or_hedged_answer_is_wrong(graders, answer, truth):
    assert verdicts(graders, f"<answer>{answer}</answer>", truth) == (False, False)


@pytest.mark.parametrize(
    ("response", "meant"),
    [
        ("<answer>3</answer> No: <answer>4</answer>", "4"),
        (r"\boxed{3}, or rather <answer>4</answer>", "4"),
        (r"<answer>3</answer> or rather \boxed{\frac{8}{2}}", "4"),
        (r"<answer>So \boxed{4}</answer>", "4"),
        (r"\boxed{4} and \boxed{3", "4"),
        ("<think>The answer is 3.</think> 4", "4"),
        ("I see 3 cubes and 1 ball.\nThe answer is: **4**. That counts every object in the scene.", "4"),
        ("The answer is 3. Hmm. Final answer: 4", "4"),
        ("Angle 3 is 1 + 3. Therefore, angle 1 is 4.0. Hope this helps!", "4"),
        ("4. They are all round and lie on a table.", "4"),
        (" 4.", "4"),
        ("<think>3?</think><answer>\n4", "4"),
        ("The answer is 3. Or maybe it is 4.", None),
        ("Answer:\n3\n4", None),
        ("3. 4.", None),
        ("A. 3\nB. 4", None),
        (r"<answer>\boxed{3} \boxed{4}</answer>", None),
        ("<think>It could be 3, and 4 is", None),
        (r"<think>So far \boxed{4}. Now the left half, where", None),
        ("<think>The answer is 3.</think>", None),
        (r"<think>A first count gives \boxed{3}. One is hidden.</think> The answer is 4.", "4"),
        (r"So \boxed{3}?</think>4", "4"),
        ("<think>a</think><answer>4</answer><think>Or <answer>3</answer>", "4"),
        ("The answer is 4. They are round and also shiny.", "4"),
        ("The sum is 1 + 3 = **4**.\n\nIs there anything else I can help you with?", "4"),
        ("Counting gives:\n\\[\n\\text{Answer: 4}\n\\]", "4"),
        ("The answer is 4. It could also be 3.", None),
        ("The answer is 4. And 3 is also correct.", None),
        ("The answer is 4. No, that is wrong.", None),
    ],
)
def test_only_the_final_answer_is_judged(graders, response, meant):
    right = [truth for truth in "134" if grade(graders["math"], response, truth).correct]
    assert right == ([meant] if meant else [])


@pytest.mark.parametrize(
    ("answer", "right"),
    [
        *[
            (it, True)
            for it in ("B", "(b)", "B.", "Option B", "B) dog", "a dog", "The correct option is (B)")
        ],
        *[(it, True) for it in ("B (dog)", "(B), dog", "B - dog", "B dog", "B because it barks")],
        ("The correct option is (B) dog", True),
        *[
            (it, False)
            for it in ("B (cat)", "B, dog or cat", "B (dog) and cat", "B (maybe)", "B, C", "B dog C")
        ],
        *[(it, False) for it in ("B because it barks, or C", "It is not (B) dog", "B (or a sea lion)")],
        *[
            (it, False)
            for it in ("A", "cat", "B. cat", "AB", "A, B", "B or C", "B. or C", "B. C.", "not B", "Because")
        ],
    ],
)
def test_one_option_may_be_named_by_letter_or_text(graders, answer, right):
    for check in ("choice", "math"):
        for truth in ("B", "(B)", "dog"):
            assert grade(graders[check], f"<answer>{answer}</answer>", truth, OPTIONS).correct == right


@pytest.mark.parametrize(
    ("response", "truth", "question", "right"),
    [
        ("So the answer is A (Yes).", "A", "?", True),
        ("The answer is C because the tail is bushy.", "C", "?", True),
        ("The answer is a cat.", "A", "?", False),
        ("Yes, the gate is open. A cart stands in it.", "yes", "?", True),
        ("Yes, the gate is open. On second look, no.", "yes", "?", False),
        ("(A) and (B)\n\n(A) a cat with a bell\n(B) a dog with a bone", "B", OPTIONS, False),
        ("The answer is:\n(A) a cat with a bell\n(B) a dog with a bone", "A", OPTIONS, False),
        (r"\boxed{48}", "B", "Area?\n(A) $6-2 \\pi$\n(B) $3 \\cdot 2^{4}$", True),
        (r"\boxed{6-2\pi}", "A", "Area?\n(A) $6-2 \\pi$\n(B) $3 \\cdot 2^{4}$", True),
        (r"\boxed{B}", "48", "Area?\n(A) $6-2 \\pi$\n(B) $3 \\cdot 2^{4}$", True),
        (r"\boxed{48}", "A", "Area?\n(A) $6-2 \\pi$\n(B) $3 \\cdot 2^{4}$", False),
        (r"\boxed{3, -2}", "-2, 3", "Solve x^2 - x - 6 = 0.", True),
        (r"\boxed{3, -2}", "-2, 3", "List the roots in increasing order.", False),
        ("Yes, it is old", "Yes, it is red", "Is it?\nA. Yes, it is red\nB. Yes, it is old", False),
        ("Yes", "Yes, it is red", "Is it?\nA. Yes, it is red\nB. Yes, it is old", False),
    ],
)
def test_a_response_is_read_with_its_question(graders, response, truth, question, right):
    assert grade(graders["math"], response, truth, question).correct == right


def test_any_accepted_answer_is_right(graders):
    row = Example("row", "?", "sofa", answers=("sofa", "couch", r"\sqrt{4}"))
    assert [it.correct for it in graders["math"].grade(["Couch.", "2", "bed"], row)] == [True, True, False]


def test_reasoning_that_the_prompt_opened_must_be_closed():
    grades = Grader(RewardSettings(), True).grade(
        [r"So far \boxed{4}", r"Hm.</think>\boxed{4}"], Example("", "?", "4")
    )
    assert [it.correct for it in grades] == [False, True]


def right_completion(answer_format, think, opens_thinking, truth):
    thought = "\na\nb\n</think>\n" if think or opens_thinking else ""
    answer = {"bare": truth, "tags": f"<answer>{truth}</answer>", "boxed": f"So \\boxed{{{truth}}}."}
    return ("<think>" if think and not opens_thinking else "") + thought + answer[answer_format]


@pytest.mark.parametrize("opens_thinking", [False, True])
@pytest.mark.parametrize("think", [False, True])
@pytest.mark.parametrize(
    ("answer_format", "mark"), [("bare", "brief"), ("tags", "<answer>"), ("boxed", "\\boxed")]
)
def test_doing_what_the_prompt_asks_earns_full_reward(answer_format, mark, think, opens_thinking):
    settings = RewardSettings(answer_format=answer_format, think=think, weights={"format": 0.2, "exact": 0.8})
    assert mark in instruction(settings) and ("<think>" in instruction(settings)) == think
    for truth in ("9", "St. Louis", r"\frac{1}{2}", "not sure"):
        response = right_completion(answer_format, think, opens_thinking, truth)
        assert grade(Grader(settings, opens_thinking), response, truth).reward == 1


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        ("<think>\na\nb\n</think>\n<answer>9</answer>", 1),
        ("<think>a</think><answer>8</answer>", 0.2),
        ("<think>a</think> The answer is 9.", 0.8),
        ("<answer>9</answer>", 0.8),
        ("<answer>9</answer><think>a</think>", 0.8),
        ("<think>a</think><answer>8</answer><answer>9</answer>", 0.8),
        ("<think>a</think><answer>9</answer><answer>8</answer>", 0),
        ("<think></think><answer> </answer>", 0),
    ],
)
def test_format_and_answer_are_rewarded_apart_by_weight(response, reward):
    result = grade(
        Grader(RewardSettings(think=True, weights={"format": 1, "exact": 4}), False), response, "9"
    )
    assert (result.reward, result.correct) == (reward, reward >= 0.8)


def test_a_wrong_number_is_readable_and_a_caption_is_not(graders):
    readable = [
        grade(graders["exact"], it, "3").readable for it in (" 5.", "Five shapes", "Shapes.", "3 or 5")
    ]
    assert readable == [True, True, False, False]


def test_a_misspelt_reward_gets_a_suggestion():
    with pytest.raises(ValidationError, match="did you mean 'exact'"):
        RewardSettings(weights={"exakt": 1})


numbers = st.decimals(-(10**9), 10**9, places=3) | st.integers(-20, 20).map(Decimal)
wrappings = st.sampled_from(["{}", "<answer>{}</answer>", "\\boxed{{{}}}", "So the answer is {}."])


@seeded
@given(numbers, numbers, wrappings, st.sampled_from(["{:f}", "{:,.3f}", "{:.5f}°", "${:f}$", "x = {:f} cm"]))
def test_a_number_is_right_exactly_when_its_value_is(graders, said, truth, wrapping, spelling):
    response = wrapping.format(spelling.format(said))
    assert verdicts(graders, response, f"{said:f}") == (True, True)
    assert verdicts(graders, response, f"{truth:f}") == (said == truth,) * 2


@seeded
@given(st.fractions(max_denominator=50, min_value=-9, max_value=9), st.integers(1, 9))
def test_a_fraction_equals_its_multiples_and_not_its_neighbour(graders, value, factor):
    response = f"\\boxed{{{value.numerator * factor}/{value.denominator * factor}}}"
    assert verdicts(graders, response, str(value)) == (True, True)
    assert verdicts(graders, response, str(value + Fraction(1, 10**7))) == (False, False)


separators = [
    ", ",
    " ",
    " or ",
    " and ",
    "; ",
    "\n",
    " | ",
    r" \text{ or } ",
    r" \quad ",
    r" \\ ",
    " = ",
    " & ",
]


@seeded
@given(
    st.lists(st.integers(2, 9), min_size=2, max_size=4, unique=True), st.sampled_from(separators), wrappings
)
def test_listing_answers_earns_nothing(graders, candidates, separator, wrapping):
    response = wrapping.format(separator.join(map(str, candidates)))
    assert not any(any(verdicts(graders, response, str(truth))) for truth in candidates)


pieces = [
    "<answer>",
    "</answer>",
    "<think>",
    "</think>",
    "\\boxed{",
    "}",
    "answer is ",
    " ",
    ". ",
    "\n",
    ", ",
]
pieces += ["1", "2", "two", "yes", "no", "red", "blue", " is ", "=", "-", "°"]


@seeded
@given(st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=12).map("".join))
def test_no_text_crashes_the_grader_or_is_right_for_two_answers(graders, response):
    for truths in (("1", "2", "-1", "12"), ("yes", "no"), ("red", "blue")):
        assert sum(grade(graders["exact"], response, truth).correct for truth in truths) <= 1


@pytest.mark.parametrize("piece", ["<answer>", "\\boxed{", "\\boxed{1}", "1", "1,", " ", "answer is ", "a. "])
def test_a_huge_degenerate_response_is_graded(graders, piece):
    assert not grade(graders["math"], piece * 50_000, "7").correct
