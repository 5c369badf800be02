"""Compares two recorded runs: the keys on which their recipes differ, and their models' scores."""

from collections.abc import Iterator, Mapping
from typing import Any

from omnigrpo.core.errors import UserError
from omnigrpo.core.evaluation.compare import compare
from omnigrpo.core.evaluation.result import Evaluation, SetResult
from omnigrpo.core.recipes.rewards import ACCURACY
from omnigrpo.infra.host.home import home
from omnigrpo.infra.storage.runs import RunRecord
from omnigrpo.tasks.stages.summary import difference_text, score_text_of

_OWN_EVALUATIONS = ("evaluate trained", "evaluate model", "evaluate champion")  # the first that a run has


def compare_runs(first: RunRecord, second: RunRecord) -> dict[str, Any]:
    before, after = (dict(_by_key(it.recipe)) for it in (first, second))
    differing = sorted(key for key in {*before, *after} if before.get(key) != after.get(key))
    values: dict[str, Any] = {
        "runs": [{"id": it.id, "name": it.name, "state": it.state} | _scores(it) for it in (first, second)],
        "settings": {key: [before.get(key), after.get(key)] for key in differing if key != "run_name"},
        "comparison": None,
        "notes": [],
    }
    if any(key.startswith("rewards.") for key in differing):
        values["notes"].append("The runs' rewards differ, so their scores may mean different things.")
    try:
        evaluations = [_evaluation(first), _evaluation(second)]
        if evaluations[0].metric != evaluations[1].metric:
            values["notes"].append("The runs' metrics differ, so they are compared by accuracy.")
            evaluations = [
                Evaluation({name: SetResult(s.rows, ACCURACY) for name, s in it.sets.items()})
                for it in evaluations
            ]
        values["comparison"] = compare(evaluations[0], evaluations[1], same_prompts=False).summary()
    except UserError as error:
        values["notes"].append(str(error))
    return values


def as_rows(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = []
    for label, run in zip(("First", "Second"), values["runs"], strict=True):
        rows.append((label, f"{run['id']}, {run['name']}, {run['state']}"))
        rows += [("", score_text_of(run))] if "accuracy" in run else []
    if values["comparison"]:
        rows.append(("Second less first", difference_text(values["comparison"])))
    changes = [f"{key}: {old!r} -> {new!r}" for key, (old, new) in values["settings"].items()] or ["the same"]
    rows += [("" if place else "Settings", text) for place, text in enumerate(changes)]
    return rows + [("Note", note) for note in values["notes"]]


def _scores(record: RunRecord) -> dict[str, Any]:
    scores = record.summary.get("trained", record.summary)
    return {name: scores[name] for name in ("metric", "score", "accuracy", "n", "interval") if name in scores}


def _evaluation(record: RunRecord) -> Evaluation:
    for stage in filter(None, map(record.stages.get, _OWN_EVALUATIONS)):
        if (home() / stage.result).is_dir():
            return Evaluation.load(home() / stage.result)
        break
    raise UserError(f"The run {record.id} has no stored evaluation of its model, so no rows are compared.")


def _by_key(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        yield from _by_key(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]
