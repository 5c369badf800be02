"""Finds the column that has each role in a user's table: the one that the recipe names, or a usual one."""

from collections.abc import Collection
from typing import Any

from omnigrpo.core.data.records import RawRecord
from omnigrpo.core.data.rows import listed_in
from omnigrpo.core.example import column_name
from omnigrpo.core.recipes.data import NO_COLUMN, ColumnSettings

USUAL_NAMES = {
    role: names.split()
    for role, names in {
        "image": "decoded_image image images image_path image_paths image_file image_filename img file_name "
        "filename imgname image_name img_path image_url",
        "question": "question problem prompt query",
        "answer": "answer solution ground_truth answer_gt label answers gt_answer gt bbox",
        "options": "options choices",
        "question_type": "question_type category type",
    }.items()
}
CHATS = ("messages", "conversations", "conversation", "texts", "prompt")
REPLIES = ("completion", "response")  # the answer, if nothing else gives one


def column_for(role: str, columns: Collection[str], settings: ColumnSettings) -> str | None:
    """Return the name of a role's column. The recipe's may go on into the cell, as `extra_info.kind` does."""
    if chosen := getattr(settings, role):
        name = column_name(chosen)
        return chosen if name in columns or name.partition(".")[0] in columns else None
    return next((name for name in USUAL_NAMES[role] if name in columns), None)


def cell(record: RawRecord, column: str) -> Any:
    if (name := column_name(column)) in record:
        return record[name]
    top, *keys = column.split(".")
    value = record.get(column_name(top))
    for key in keys:
        value = nested.get(key) if isinstance(nested := listed_in(value), dict) else None
    return value


def reply_columns(settings: ColumnSettings) -> tuple[str, ...]:
    """Return the columns that may hold a whole response, the recipe's first."""
    return (named, *REPLIES) if (named := settings.response) and named != NO_COLUMN else REPLIES


def has_role(role: str, columns: Collection[str], settings: ColumnSettings) -> bool:
    replies = (column_name(name).partition(".")[0] for name in reply_columns(settings))
    others = {"image": ("image_1", "image1"), "question": CHATS, "answer": ("reward_model", *replies)}[role]
    return bool(column_for(role, columns, settings)) or any(name in columns for name in others)


def roles_in(record: RawRecord, settings: ColumnSettings) -> set[str]:
    has_chat = any(isinstance(listed_in(record.get(name)), list) for name in CHATS)
    roles = {role for role in ("image", "question", "answer") if has_role(role, record, settings)}
    return roles | {"question", "answer"} if has_chat else roles


def how_to_name(role: str, columns: Collection[str], settings: ColumnSettings, otherwise: str = "") -> str:
    if chosen := getattr(settings, role):
        remedy = f"data.columns.{role} is {chosen!r}, which is no column"
    else:
        remedy = f"name the column in data.columns.{role}{otherwise}"
    return f"{remedy}; there are: {', '.join(columns)}"
