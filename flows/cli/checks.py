"""Checks of a recipe and its cluster, before a run."""

import typer

app = typer.Typer()
