"""Wraps `mlflow`'s command line, so that the server's pages open on runs rather than on traces."""

import json
from pathlib import Path
from typing import Any

from mlflow import server

# The UI keeps these in the browser, and no setting of the server changes their defaults.
PREFERENCES = {
    "mlflow.workflowType_v1": "machine_learning",
    "mlflow.assistant.fab.autoOpenedOnFirstLoad_v1": True,  # else a chat panel covers a quarter of the page
}


def main() -> None:
    """Run MLflow's CLI with our app in uvicorn's command, as `--app-name` takes only an entry point."""
    from mlflow.cli import cli

    # An MLflow that has renamed it still serves, with its own defaults.
    if build := vars(server).get("_build_uvicorn_command"):
        ours = ["--factory", f"{__spec__.name}:create_app"]
        server._build_uvicorn_command = lambda *it, **options: [*build(*it, **options)[:-1], *ours]
    cli()


def create_app() -> Any:
    from mlflow.server.fastapi_app import app

    server.app.view_functions["serve"] = _index
    return app


def _index() -> str:
    """Return MLflow's page, with a script that sets the preferences which the user has not."""
    page = Path(str(server.app.static_folder), "index.html").read_text(encoding="utf-8")
    script = "".join(
        f"localStorage[{key!r}] ??= {json.dumps(value)!r};" for key, value in PREFERENCES.items()
    )
    return page.replace("</head>", f"<script>{script}</script></head>")


if __name__ == "__main__":
    main()
