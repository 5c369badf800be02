"""The commands that look at running and past runs. They need no server."""

import json
import re
import time
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

from omnigrpo.flows.cli.options import Json, command
from omnigrpo.flows.cli.output import Report, labelled, printable

if TYPE_CHECKING:
    from omnigrpo.infra.storage.runs import RunRecord

RUN_HELP = "A run's id or name, its MLflow id, or a recipe's name or file for its newest run."
Run = Annotated[str | None, typer.Argument(help=RUN_HELP)]
_POLL_SECONDS = 1
_COLOUR = re.compile(r"\x1b\[[\d;]*m")

app = typer.Typer()


@command(app)
def status(run: Run = None, limit: Annotated[int, typer.Option(min=1, help="Runs to list.")] = 20) -> Report:
    """List running and past runs, or show one run's stages and result."""
    from omnigrpo.infra.storage.runs import RUNNING, all_runs
    from omnigrpo.tasks.stages.summary import findings

    if not run:
        records = [it for place, it in enumerate(all_runs()) if place < limit or it.state == RUNNING]
        table = _table([["ID", "RECIPE", "NAME", "STATE", "TOOK", ""], *map(_line, records)])
        return {"runs": list(map(_values, records))}, table if records else "There are no runs yet."
    record = _find(run)
    rows = [("Run", f"{record.id}, {record.name}, of {record.recipe_name}")]
    rows.append(("State", f"{record.state} {_took(record)}"))
    rows += [(label, f"{it.state} {it.progress}".strip()) for label, it in record.stages.items()]
    return _values(record), labelled(rows + (findings(record.summary) or [("", record.detail)]))


@app.command()
def logs(
    run: Run = None,
    stage: Annotated[str, typer.Option(help="Only the stages whose names hold this, such as train.")] = "",
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends.")] = False,
    as_json: Json = False,
) -> None:
    """Print the logs of a run's jobs; by default, the newest run's."""
    from omnigrpo.core.errors import UserError
    from omnigrpo.infra.host.home import home
    from omnigrpo.infra.storage.runs import RUNNING, read_run

    record, shown = _find(run), dict[str, str]()
    while True:
        for label, it in record.stages.items():
            if stage not in label:
                continue
            file = home() / it.log
            text = file.read_text(encoding="utf-8", errors="replace") if file.exists() else ""
            text = _COLOUR.sub("", text)  # Ray writes them into every worker's line
            heading = "" if label in shown else f"== {label}: {it.state}\n"
            new, shown[label] = heading + text[len(shown.get(label, "")) :], text
            print("" if as_json else printable(new), end="", flush=True)
        if not (follow and record.state == RUNNING):
            break
        time.sleep(_POLL_SECONDS)
        record = read_run(record.id)
    if stage and not shown:
        raise UserError(f"The run {record.id} has no stage {stage!r}. It has: {', '.join(record.stages)}.")
    if as_json:
        print(json.dumps({"id": record.id, "state": record.state, "detail": record.detail, "logs": shown}))
    elif record.detail and not record.summary:
        print(printable(f"== {record.state}\n{record.detail}"))


@command(app)
def compare(
    first: Annotated[str, typer.Argument(help=RUN_HELP)],
    second: Annotated[str, typer.Argument(help="The other run.")],
) -> Report:
    """Compare two runs: their settings, and their last scores row by row."""
    from omnigrpo.tasks.comparing_runs import as_rows, compare_runs

    values = compare_runs(_find(first), _find(second))
    return values, labelled(as_rows(values))


def _find(run: str | None) -> "RunRecord":
    from omnigrpo.core.recipes.loading import load_recipe
    from omnigrpo.infra.storage.runs import find_run

    return find_run(load_recipe(run).name if run and run.endswith((".yaml", ".yml")) else run)


def _values(record: "RunRecord") -> dict[str, Any]:
    return record.model_dump(mode="json", exclude={"format_version"}) | {"recipe": record.recipe_name}


def _line(record: "RunRecord") -> list[str]:
    label, stage = next(reversed(record.stages.items()), ("", None))
    last = record.detail.partition("\n")[0][:100]
    now = f"{label}: {stage.progress}" if stage and not record.ended and not last else last
    verdict = f"{record.verdict}. " if record.summary and record.verdict else ""
    return [record.id, record.recipe_name, record.name, record.state, _took(record), verdict + now]


def _took(record: "RunRecord") -> str:
    if not record.ended and record.state != "running":
        return ""
    seconds = ((record.ended or datetime.now(UTC)) - record.started).total_seconds()
    return str(timedelta(seconds=round(seconds)))


def _table(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
