"""Passes jobs' journals on to the MLflow run."""

import base64
from collections import defaultdict
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

from omnigrpo.infra.journal import Entry, Journal
from omnigrpo.infra.tracking.run import TrackedRun

STYLE = (
    "body{font:14px system-ui;margin:1em;background:#fff;color:#111}img{max-width:280px;margin-right:.5em}"
    "td,p{white-space:pre-wrap;overflow-wrap:anywhere}td{border-top:1px solid #ddd;padding:.2em 1em .2em 0}"
    "th{text-align:left;padding-right:1em}"
)


def relay(run: TrackedRun, stage: str, journal: Journal, entries: list[Entry]) -> None:
    """The run gets each step once, however often a retry, a reuse or another flow reads it again."""
    steps: dict[int, dict[str, float]] = defaultdict(dict)
    for entry in entries:
        for name, value in entry.get("metrics", {}).items():
            steps[entry["step"]][name if "/" in name else f"{stage}/{name}"] = value
    run.log_curves(steps)
    for entry in entries:
        if "samples" in entry:
            page = partial(samples_page, entry, journal.folder)
            run.log_text_once(page, f"samples/step-{entry['step']:05}.html")


def samples_page(entry: Entry, images: Path) -> str:
    head = f'<!doctype html><meta charset="utf-8"><style>{STYLE}</style><h2>Step {entry["step"]}</h2>'
    return head + "".join(_group(sample, images) for sample in entry["samples"])


def _group(sample: dict[str, Any], images: Path) -> str:
    pictures = "".join(
        f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(image).decode()}">'
        for image in map(Journal(images).read_image, sample["images"])
        if image
    )
    rows = "".join(
        f"<tr><td>{reward:.2f}</td><td>{escape(response)}</td></tr>"
        for reward, response in zip(sample["rewards"], sample["responses"], strict=True)
    )
    return (
        f"<h3>{escape(sample['id'])}</h3>{pictures}<p>{escape(sample['question'])}</p>"
        f"<p><b>Answer:</b> {escape(sample['answer'])}</p>"
        f"<table><tr><th>Reward</th><th>Response</th></tr>{rows}</table>"
    )
