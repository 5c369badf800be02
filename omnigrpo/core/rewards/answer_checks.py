"""Applies a built-in check to a reply, against each of a row's accepted answers."""

from omnigrpo.core.example import Example
from omnigrpo.core.rewards.benchmark_metrics import anls, relaxed, vqa
from omnigrpo.core.rewards.checks import is_exact, is_same_text
from omnigrpo.core.rewards.expressions import Comparison, quick_verdict
from omnigrpo.core.rewards.extract import final_answer, whole_answer, without_reason
from omnigrpo.core.rewards.options import chosen_option, fits_another_option, listed_options

BENCHMARK_METRICS = {"relaxed": relaxed, "anls": anls, "vqa": vqa}


def answer_in(reply: str, example: Example) -> str | None:
    # An expected answer may itself look like several sentences, as "St. Louis" does.
    is_expected = reply and any(is_same_text(reply, truth) for truth in example.answers)
    return reply if is_expected else final_answer(reply)


def benchmark_score(name: str, reply: str, example: Example) -> float:
    """Score by a benchmark's metric. The full stop that ends a sentence is not held against its answer."""
    answer = whole_answer(reply)
    return max(BENCHMARK_METRICS[name](it, example.answers) for it in {answer, answer.removesuffix(".")})


def check_answer(name: str, answer: str, example: Example) -> bool | list[Comparison]:
    """Return the verdict of `exact`, `choice` or `math`, or comparisons of which one must hold."""
    options, undecided = listed_options(example.question), []
    for said in dict.fromkeys((answer, without_reason(answer))):
        chosen = None if name == "exact" else chosen_option(said, options)
        for truth in dict.fromkeys(filter(None, example.answers)):
            if name != "choice" and is_exact(said, truth) and not fits_another_option(said, truth, options):
                return True
            expected = None if name == "exact" else chosen_option(truth, options)
            if chosen and chosen == expected:
                return True
            if name == "math" and not (options and chosen and expected):
                # An option's letter stands for its value.
                pair = options.get(chosen or "", said), options.get(expected or "", truth)
                if (verdict := quick_verdict(*pair, example.question)) is True:
                    return True
                undecided += [verdict] if isinstance(verdict, tuple) else []
    return undecided or False
