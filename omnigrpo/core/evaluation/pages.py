"""Renders evaluations and comparisons as HTML pages. `sets` are the examples that were evaluated."""

from collections.abc import Mapping, Sequence

from omnigrpo.core.data.html import render
from omnigrpo.core.evaluation.compare import Comparison
from omnigrpo.core.evaluation.result import Evaluation
from omnigrpo.core.evaluation.wording import change_text, score_text
from omnigrpo.core.example import Example

_CARDS = 24  # in each list; the table has every row
_SHARED = {"cards": _CARDS, "score_text": score_text, "change_text": change_text}


def evaluation_page(evaluation: Evaluation, sets: Mapping[str, Sequence[Example]]) -> str:
    return render("evaluation/templates/evaluation.html", evaluation=evaluation, examples=sets, **_SHARED)


def comparison_page(
    comparison: Comparison, sets: Mapping[str, Sequence[Example]], names: tuple[str, str] | None = None
) -> str:
    """Render a comparison. `names` are those of the models before and after."""
    template = "evaluation/templates/comparison.html"
    return render(template, comparison=comparison, examples=sets, names=names, **_SHARED)
