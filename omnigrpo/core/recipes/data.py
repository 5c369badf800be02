"""The `data` section: where the rows come from, and which are kept."""

from typing import Annotated

from pydantic import PositiveFloat, StringConstraints

from omnigrpo.core.recipes.section import Section, convergence, section

SetName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")]


class ColumnSettings(Section):
    image: str | None = convergence(None, "The column of images. Unset looks for the usual names.")
    question: str | None = convergence(None, "The column of questions. Unset looks for the usual names.")
    answer: str | None = convergence(None, "The column of answers. Unset looks for the usual names.")


class LimitSettings(Section):
    faulty_share: float | None = convergence(
        None, "Fail if more of a source is faulty. Unset is 0.1, or 0.5 under 100 rows.", ge=0, le=1
    )
    megapixels: float = convergence(64.0, "The largest image, judged from its header.", gt=0, le=170)
    image_mib: float = convergence(64.0, "The largest image file.", gt=0)
    row_kib: int = convergence(1024, "The most text in one row.", ge=1)
    archive_gib: float = convergence(256.0, "The most that one archive may expand to.", gt=0)
    archive_ratio: float = convergence(200.0, "The most times its own size that it may expand to.", ge=1)


class SyntheticSettings(Section):
    seed: int = convergence(0, "The scenes derive from it.", ge=0)
    images: int = convergence(320, "Scenes, each with one question.", ge=2)
    size: int = convergence(512, "Their width and height in pixels.", ge=24, le=4096)
    max_objects: int = convergence(6, "Scenes hold from one to this many shapes, equally often.", ge=1, le=16)


class DataSettings(Section):
    source: str = convergence(
        "synthetic:counting",
        "A folder, a file, `s3://bucket/prefix`, a hub id with an optional `@revision`, or the generator.",
        min_length=1,
    )
    mix: dict[str, PositiveFloat] = convergence(
        {}, "More training sources, each with its weight in the prompts drawn. `source` weighs 1."
    )
    held_out: dict[SetName, str] = convergence(
        {}, "Sources to evaluate on, by name; the first is the main one. Unset uses the source's own."
    )
    held_out_share: float = convergence(
        0.1, "The share of images to hold out, when nothing else gives a held-out set.", gt=0, lt=1
    )
    max_prompt_tokens: int | None = convergence(
        None, "Drop longer prompts. Unset drops those that leave no room in `model.context`.", ge=1
    )
    text_only_rows: bool = convergence(False, "Keep rows of your own tables that have no image.")
    columns: ColumnSettings = section(ColumnSettings, "For your own JSON Lines, CSV or Parquet.")
    limits: LimitSettings = section(LimitSettings, "What is refused.")
    synthetic: SyntheticSettings = section(SyntheticSettings, "For `synthetic:counting` only.")
