"""Grades a file of responses. No row is skipped, because grades are matched to rows by their order."""

from collections.abc import Iterator
from pathlib import Path

from omnigrpo.core.data.rows import Drop, Reason, answer_text, attempt
from omnigrpo.core.errors import UserError
from omnigrpo.core.example import Example
from omnigrpo.core.recipes.rewards import RewardSettings
from omnigrpo.core.rewards.custom import reward_snapshot
from omnigrpo.core.rewards.extract import marked_answer
from omnigrpo.core.rewards.grader import Grade, Grader

_ROW_KIB = 4096
_NEEDED = {"response", "answer"}


def read_responses(path: Path) -> Iterator[tuple[str, Example]]:
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give JSON Lines with `response` and `answer`.")
    number = 0
    for number, record in _records(path):
        row = record if isinstance(record, Drop) else attempt(_row, record, f"{path.name}:{number}")
        if isinstance(row, Drop):
            problem = ": ".join(filter(None, (row.reason, row.detail)))
            raise UserError(f"{path}, line {number}: {problem}. Each row needs a `response` and an `answer`.")
        yield row
    if not number:
        raise UserError(f"{path} has no rows. Give JSON Lines with `response` and `answer`.")


def _records(path: Path) -> Iterator[tuple[int, dict[str, object] | Drop]]:
    from omnigrpo.core.data import records  # loads Arrow, which grading itself does not need

    try:
        yield from records.read_records(path, _ROW_KIB, _NEEDED.issubset)
    except records.NoHeaderError:
        raise UserError(f"{path} has no header line that names `response` and `answer`. Add one.") from None


def _row(record: dict[str, object], row_id: str) -> tuple[str, Example]:
    truth = answer_text(record.get("answer"))
    response = record.get("response")
    if isinstance(response, bool | int | float):
        response = str(response)
    if not isinstance(response, str):
        raise Drop(Reason.MALFORMED, "its response is missing or not text")
    return response, Example(row_id, str(record.get("question") or ""), marked_answer(truth) or truth)


def grade_file(path: Path, settings: RewardSettings | None = None) -> list[Grade]:
    """Grade each row of a table that has `response` and `answer` columns, and optionally `question`."""
    rows = list(read_responses(path))  # a bad row is refused before any is graded
    settings = settings or RewardSettings()
    with Grader(settings, opens_thinking=False, code=reward_snapshot(settings)) as grader:
        return [grader.grade([response], example)[0] for response, example in rows]
