"""Collects the files of a published model."""

from pathlib import Path
from typing import Any

from omnigrpo.core.results.files import checksums, file_names
from omnigrpo.core.results.manifest import MANIFEST, Manifest

STAGE = "model"  # the stage in a published model's manifest
CARD = "README.md"
VERIFICATION = "verification.json"
CHECKSUMS = "SHA256SUMS"
LINEAGE = "lineage"


def bundle(
    model: Path,
    card: str,
    inputs: dict[str, Any],
    extras: Path,
    lineage: Path | None = None,
    verification: str | None = None,
) -> tuple[dict[str, Path], Manifest]:
    """Return the files to publish, by name, and their manifest. The files that we add go into `extras`."""
    names = [
        name
        for name in file_names(model)
        if name not in (CARD, VERIFICATION, CHECKSUMS, MANIFEST)
        and not any(part.startswith(".") for part in name.split("/"))
    ]
    cards = {CARD: card} | ({VERIFICATION: verification} if verification else {})
    for name, text in cards.items():
        (extras / name).write_text(text, encoding="utf-8")
    files = {name: model / name for name in names} | {name: extras / name for name in (*cards, CHECKSUMS)}
    sums = checksums(model, names) | checksums(extras, cards)
    if lineage:
        for name, checksum in checksums(lineage, file_names(lineage)).items():
            files[f"{LINEAGE}/{name}"], sums[f"{LINEAGE}/{name}"] = lineage / name, checksum
    lines = [f"{checksum}  {name}\n" for name, checksum in sorted(sums.items())]
    (extras / CHECKSUMS).write_text("".join(lines), encoding="utf-8")
    return files, Manifest.of(STAGE, inputs, {}, sums | checksums(extras, [CHECKSUMS]))
