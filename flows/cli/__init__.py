"""The command line. Each command imports what it needs when it runs, so that `--help` is instant."""

import sys
from typing import Annotated

import typer

from omnigrpo.flows.cli import cards, checks, models, runs, serving, stages, task, tools
from omnigrpo.flows.cli.output import guard

app = typer.Typer(
    help="GRPO for vision-language models, from a checkpoint to a published model.",
    epilog="Start with `omnigrpo run smoke`, which tests the installation, or with `omnigrpo init DIR`.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (task, stages, checks, runs, cards, serving, models, tools):
    app.add_typer(group.app)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"omnigrpo {version('omnigrpo')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None: ...


def main() -> None:
    arguments = sys.argv[1:] or ["--help"]
    sys.exit(guard(lambda: app(arguments, standalone_mode=False), as_json="--json" in arguments))
