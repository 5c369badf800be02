"""Puts a flow's summary into words, for the terminal and for its pages in Prefect and MLflow."""

from collections.abc import Mapping
from typing import Any

from omnigrpo.core.evaluation.wording import change_text, score_text
from omnigrpo.core.publishing.card import as_text
from omnigrpo.core.recipes.rewards import ACCURACY


def as_markdown(summary: Mapping[str, Any]) -> str:
    return "\n".join(
        f"- **{label}:** {as_text(text)}" if label else f"  - {as_text(text)}"
        for label, text in findings(summary)
    )


def verdict_of(summary: Mapping[str, Any]) -> tuple[str, str]:
    """Return a word or two for a run's name, and the reason. Both are empty if nothing was judged."""
    if decision := summary.get("decision"):
        return "promoted" if decision["promoted"] else "not promoted", " ".join(decision["reasons"])
    if "regression" in summary:
        if summary["champion"] is None:
            return "no champion", "Nothing was scored."
        if summary["regression"]:
            return "regression", " ".join(summary["regressions"])
        return "no regression", f"{summary['champion']} scores {score_text_of(summary)}."
    if problems := summary.get("health_problems"):
        return "unhealthy", " ".join(problems)
    if "accuracy" in summary and "interval" in summary:
        against = (
            f" The difference is {difference_text(summary['comparison'])}." if "comparison" in summary else ""
        )
        score = score_text(summary.get("score", summary["accuracy"]), _metric(summary))
        return score, f"It scores {score_text_of(summary)}.{against}"
    return "", ""


def findings(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the summary as labelled lines. A line without a label continues the one before it."""
    return _warm_up(summary) + _training(summary) + _scores(summary) + _places(summary) + _verdict(summary)


def _warm_up(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    if "last_loss" not in (sft := summary.get("sft", summary)):
        return []
    losses = f"the loss went from {sft['first_loss']:.3f} to {sft['last_loss']:.3f}"
    return [("Warmed up", f"to step {sft['steps']}, on {sft['rows']} rows; {losses}")]


def _training(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Describe the training of the `train` flow, which has no gate to report on its health."""
    if "steps" not in summary or "last_loss" in summary:
        return []
    problems = [("Unhealthy", problem) for problem in summary.get("health_problems", [])]
    return [("Trained", f"to step {summary['steps']}"), *problems]


def _scores(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = []
    if "baseline" in summary:
        before = f"{_label(summary['baseline'])} before" if "trained" in summary else "Against"
        rows.append((before, score_text_of(summary["baseline"])))
    if "trained" in summary:
        rows.append((f"{_label(summary['trained'])} after", score_text_of(summary["trained"])))
    if "accuracy" in summary and "interval" in summary:
        rows.append((_label(summary), score_text_of(summary)))
    if "comparison" in summary:
        comparison = summary["comparison"]
        rows.append(("Difference", difference_text(comparison)))
        if comparison["fixed"] and _metric(comparison) == ACCURACY:
            rows.append(
                ("", f"{comparison['fixed_from_unreadable']} of the fixed rows had no readable answer before")
            )
    return rows + [("Warning", leak) for leak in summary.get("leaks", [])]


def _places(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    labels = {
        "folder": "Result",
        "published_uri": "Model",
        "adapter_uri": "Adapter",
        "registered_as": "Registered as",
    }
    rows = [(label, summary[name]) for name, label in labels.items() if name in summary]
    engine = summary.get("training", summary).get("engine")  # older results do not name it
    if (scorer := summary.get("evaluation_engine", engine)) != engine:
        rows.insert(0, ("Scored by", scorer))
    return [("Sampled by", engine), *rows] if engine else rows


def _verdict(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    if "regression" in summary:
        if summary["champion"] is None:
            return [("Champion", "There is none yet, so nothing was scored.")]
        found = [("Regression", text) for text in summary["regressions"] or ["none"]]
        return [("Champion", summary["champion"]), *found]
    if not (decision := summary.get("decision")):
        return []
    outcome = "Promoted to champion" if decision["promoted"] else "Not promoted"
    if (gain := decision["smallest_detectable_gain"]) is None:
        reach = "no gain, because the held-out set is too small or the score to beat is too high"
    else:
        size = change_text(gain, _metric(summary.get("trained", {})), sign="")
        reach = f"a gain of {size} or more, with 80% probability"
    return [
        ("Gate", outcome + (", as an earlier run decided." if decision["repeated"] else ".")),
        *(("", reason) for reason in decision["reasons"]),
        ("Can detect", reach),
    ]


def score_text_of(score: Mapping[str, Any]) -> str:
    metric = _metric(score)
    low, high = (score_text(end, metric) for end in score["interval"])
    rows = f"{score['n']} held-out rows (95% interval {low} to {high})"
    if metric == ACCURACY:
        return f"{score['accuracy']:.1%} of {rows}"
    return f"{metric} {score_text(score['score'], metric)} on {rows}, accuracy {score['accuracy']:.1%}"


def _metric(values: Mapping[str, Any]) -> str:
    return str(values.get("metric", ACCURACY))


def _label(score: Mapping[str, Any]) -> str:
    return "Accuracy" if _metric(score) == ACCURACY else "Score"


def difference_text(comparison: Mapping[str, Any]) -> str:
    better, worse = ("fixed", "broken") if _metric(comparison) == ACCURACY else ("rows better", "worse")
    return (
        f"{change_text(comparison['difference'], _metric(comparison))}: {comparison['fixed']} {better}, "
        f"{comparison['broken']} {worse}, p = {comparison['p_value']:.2g}"
    )
