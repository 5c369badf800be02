"""The `data` section: where the rows come from, and which are kept."""

from typing import Annotated, Literal

from pydantic import PositiveFloat, StringConstraints

from omnigrpo.core.recipes.section import Section, convergence, section

NO_COLUMN = "none"

SetName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")]


class ColumnSettings(Section):
    image: str | None = convergence(None, "The column of images. Unset looks for the usual names.")
    question: str | None = convergence(None, "The column of questions. Unset looks for the usual names.")
    answer: str | None = convergence(None, "The column of answers. Unset looks for the usual names.")
    response: str | None = convergence(
        None,
        "The column of responses that the warm-up teaches. Unset takes a chat's last reply, the usual names "
        "or else the answer, and `none` always takes the answer.",
    )
    options: str | None = convergence(
        None, "The column of options. Unset looks for the usual names, and `none` shows the model none."
    )
    question_type: str | None = convergence(
        None, "The column by which scores are also reported. Unset looks for the usual names."
    )


class LimitSettings(Section):
    faulty_share: float | None = convergence(
        None,
        "Fail if a source's share of faulty rows exceeds this. Unset is 0.1, or 0.5 under 100 rows.",
        ge=0,
        le=1,
    )
    megapixels: float = convergence(64.0, "Drop images that have more megapixels than this.", gt=0, le=170)
    image_mib: float = convergence(64.0, "Drop image files that are larger than this.", gt=0)
    row_kib: int = convergence(1024, "Drop rows that have more text than this.", ge=1)
    archive_gib: float = convergence(256.0, "Refuse an archive that expands to more than this.", gt=0)
    archive_ratio: float = convergence(200.0, "Refuse an archive with a higher compression ratio.", ge=1)


class SyntheticSettings(Section):
    seed: int = convergence(0, "The seed of the generated scenes.", ge=0)
    images: int = convergence(320, "The number of scenes, each with one question.", ge=2)
    size: int = convergence(512, "The width and height of a scene in pixels.", ge=24, le=4096)
    max_objects: int = convergence(6, "Scenes hold from one to this many shapes, equally often.", ge=1, le=16)


class DataSettings(Section):
    source: str = convergence(
        "synthetic:counting",
        "A folder, a file, `s3://bucket/prefix`, a hub id (`owner/name@revision`), or `synthetic:counting`.",
        min_length=1,
    )
    mix: dict[str, PositiveFloat] = convergence(
        {}, "More training sources, each with its sampling weight. `data.source` has weight 1."
    )
    held_out: dict[SetName, str] = convergence(
        {}, "Sources to evaluate on, by name; the first is the main set. Unset uses the data's splits."
    )
    held_out_share: float = convergence(
        0.1, "The share of images to hold out, if neither the data nor the recipe names a set.", gt=0, lt=1
    )
    max_prompt_tokens: int | None = convergence(
        None, "Drop prompts longer than this. Unset drops those that leave no room in `model.context`.", ge=1
    )
    text_only_rows: bool = convergence(False, "Keep rows of your own tables that have no image.")
    unanswered_rows: bool = convergence(False, "Keep rows that have no answer, for rewards that need none.")
    numbered_answers: Literal["auto", "from_0", "from_1", "values"] = convergence(
        "auto", "Whether a whole number that answers a row with options is an index, or the option itself."
    )
    columns: ColumnSettings = section(ColumnSettings, "Column names in your own tables; `a.b` is nested.")
    limits: LimitSettings = section(LimitSettings, "Limits on the size and quality of the data.")
    synthetic: SyntheticSettings = section(SyntheticSettings, "For `synthetic:counting` only.")
