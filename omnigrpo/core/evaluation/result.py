"""Holds and stores an evaluation: every response with its grade, and the metrics that follow."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from omnigrpo.core.errors import UserError
from omnigrpo.core.evaluation.statistics import (
    CONFIDENCE,
    Interval,
    gap_interval,
    mean_interval,
    pass_at,
    share_interval,
)
from omnigrpo.core.recipes.rewards import ACCURACY
from omnigrpo.core.rewards.grader import Grade
from omnigrpo.core.rewards.means import reward_means, type_key

FORMAT_VERSION = 2  # 1 has no metric but accuracy, and no scores by reward
_INDEX = "evaluation.json"
_ROWS = "rows.parquet"
FILES = (_INDEX, _ROWS)


@dataclass(frozen=True)
class Response:
    text: str
    tokens: int
    truncated: bool
    grade: Grade


@dataclass(frozen=True)
class ScoredRow:
    index: int  # in its set
    id: str
    image: str  # the key of its first image, which clusters it; its id if it has none
    question: str
    answer: str
    question_type: str
    responses: tuple[Response, ...]

    @property
    def right(self) -> int:
        return sum(response.grade.correct for response in self.responses)

    @property
    def accuracy(self) -> float:
        return self.right / len(self.responses)

    def score(self, metric: str) -> float:
        return sum(response.grade.score(metric) for response in self.responses) / len(self.responses)


@dataclass(frozen=True)
class SetResult:
    rows: list[ScoredRow]
    metric: str = ACCURACY  # what `score` and `interval` are of

    @property
    def n(self) -> int:
        return len(self.rows)

    @property
    def grades(self) -> list[Grade]:
        return [response.grade for row in self.rows for response in row.responses]

    @property
    def images(self) -> int:
        return len({row.image for row in self.rows})

    @property
    def accuracy(self) -> float:
        return fmean(row.accuracy for row in self.rows)

    @cached_property
    def scores(self) -> list[float]:
        return [row.score(self.metric) for row in self.rows]

    @property
    def score(self) -> float:
        return fmean(self.scores)

    @cached_property
    def interval(self) -> Interval:
        return self.interval_at(CONFIDENCE)

    @cached_property
    def accuracy_interval(self) -> Interval:
        return share_interval([row.accuracy for row in self.rows], [row.image for row in self.rows])

    def interval_at(self, confidence: float) -> Interval:
        is_a_share = self.metric == ACCURACY or {grade.score(self.metric) for grade in self.grades} <= {0, 1}
        of = share_interval if is_a_share else mean_interval
        return of(self.scores, [row.image for row in self.rows], confidence)

    @cached_property
    def reward_means(self) -> dict[str, float]:
        return reward_means((row.question_type, it.grade) for row in self.rows for it in row.responses)

    @cached_property
    def by_type(self) -> dict[str, "SetResult"]:
        groups = defaultdict(list)
        for row in self.rows:
            groups[row.question_type].append(row)
        return {name: SetResult(rows, self.metric) for name, rows in sorted(groups.items())}

    def metrics(self) -> dict[str, float]:
        readable = self._mean(lambda it: it.grade.readable)
        return {
            "score": self.score,
            "score_low": self.interval[0],
            "score_high": self.interval[1],
            "accuracy": self.accuracy,
            "accuracy_low": self.accuracy_interval[0],
            "accuracy_high": self.accuracy_interval[1],
            "n": self.n,
            "readable_rate": readable,
            "accuracy_when_readable": self.accuracy / readable if readable else 0.0,
            "format_rate": self._mean(lambda it: it.grade.formatted),
            "truncation_rate": self._mean(lambda it: it.truncated),
            "grader_failures": sum(it.grade.failed for row in self.rows for it in row.responses),
            "reward": self._mean(lambda it: it.grade.reward),
            "response_tokens": self._mean(lambda it: it.tokens),
        } | {f"pass_at_{k}": chance for k, chance in self.pass_at_k.items()}

    @cached_property
    def pass_at_k(self) -> dict[int, float]:
        samples = len(self.rows[0].responses)
        ks = sorted({2**power for power in range(samples.bit_length())} | {samples})
        return {k: fmean(pass_at(k, row.right, samples) for row in self.rows) for k in ks}

    def _mean(self, of: Callable[[Response], float]) -> float:
        return fmean(of(response) for row in self.rows for response in row.responses)


@dataclass(frozen=True)
class Evaluation:
    sets: dict[str, SetResult]  # the first is the main one

    @property
    def main(self) -> SetResult:
        return next(iter(self.sets.values()))

    @property
    def accuracy(self) -> float:
        return self.main.accuracy

    @property
    def metric(self) -> str:
        return self.main.metric

    @property
    def score(self) -> float:
        return self.main.score

    @property
    def n(self) -> int:
        return self.main.n

    @property
    def interval(self) -> Interval:
        return self.main.interval

    @property
    def readable_rate(self) -> float:
        return self.main.metrics()["readable_rate"]

    @property
    def notes(self) -> list[str]:
        """Warnings about whatever made the scores lower than the model deserves."""
        return [
            f"A reward timed out or crashed on {count:.0f} responses of {name}, and gave them 0. "
            f"The first: {next(grade.failure for grade in result.grades if grade.failed)}"
            for name, result in self.sets.items()
            if (count := result.metrics()["grader_failures"])
        ]

    @property
    def gap(self) -> tuple[float, Interval] | None:
        """The score on valA less that on valB: what CoGenT's unseen pairings of colour and shape cost."""
        if not {"valA", "valB"} <= self.sets.keys():
            return None
        a, b = self.sets["valA"], self.sets["valB"]
        return a.score - b.score, gap_interval(a.score, a.interval, b.score, b.interval)

    def metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, result in self.sets.items():
            own = result.metrics() | result.reward_means
            metrics |= {f"{name}/{metric}": float(value) for metric, value in own.items()}
            for kind, part in result.by_type.items():
                metrics[f"{name}/accuracy_by_type/{type_key(kind)}"] = part.accuracy
                metrics[f"{name}/score_by_type/{type_key(kind)}"] = part.score
        if self.gap:
            gap, (low, high) = self.gap
            metrics |= {"valA_valB_gap": gap, "valA_valB_gap_low": low, "valA_valB_gap_high": high}
        return metrics

    def summary(self) -> dict[str, Any]:
        """Describe the main set's result, in JSON values."""
        figures = {"metric": self.metric, "score": self.score, "accuracy": self.accuracy, "n": self.n}
        return figures | {"interval": list(self.interval)}

    def table(self) -> dict[str, list[Any]]:
        """Return a table with one line per response, by column."""
        labels = dict.fromkeys(
            it for result in self.sets.values() for grade in result.grades for it in grade.scores
        )
        lines = [
            {"set": name, "id": row.id, "question_type": row.question_type, "question": row.question}
            | {"expected": row.answer, "response": it.text, "tokens": it.tokens, "truncated": it.truncated}
            | {field: value for field, value in vars(it.grade).items() if field != "scores"}
            | {"score": it.grade.score(result.metric)}
            | {f"rewards/{label}": it.grade.scores.get(label) for label in labels}
            for name, result in self.sets.items()
            for row in result.rows
            for it in row.responses
        ]
        return {column: [line[column] for line in lines] for column in lines[0]}

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        rows: list[dict[str, Any]] = [
            {"set": name} | asdict(row) for name, result in self.sets.items() for row in result.rows
        ]
        for grade in (response["grade"] for row in rows for response in row["responses"]):
            grade["scores"] = json.dumps(grade["scores"])  # their names differ from one response to the next
        pq.write_table(pa.Table.from_pylist(rows), folder / _ROWS, compression="zstd")
        index = {"format_version": FORMAT_VERSION, "metric": self.metric, "metrics": self.metrics()}
        (folder / _INDEX).write_text(json.dumps(index, indent=2))

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (folder / _INDEX).is_file():
            raise UserError(f"{folder} holds no evaluation. Make one with `omnigrpo evaluate`.")
        index = json.loads((folder / _INDEX).read_bytes())
        if (version := index["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"{folder} has an evaluation of format {version}, and this omnigrpo reads up to "
                f"{FORMAT_VERSION}. Upgrade omnigrpo, or evaluate again."
            )
        sets = defaultdict(list)
        for row in pq.ParquetFile(folder / _ROWS).read().to_pylist():
            responses = tuple(Response(**it | {"grade": _grade(it["grade"])}) for it in row.pop("responses"))
            name = row.pop("set")
            sets[name].append(ScoredRow(**row, responses=responses))
        return cls({name: SetResult(rows, index.get("metric", ACCURACY)) for name, rows in sets.items()})


def _grade(stored: dict[str, Any]) -> Grade:
    return Grade(**stored | {"scores": json.loads(stored.get("scores", "{}"))})
