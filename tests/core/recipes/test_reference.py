import ast
from pathlib import Path

from omnigrpo.core.recipes.keys import recipe_keys
from omnigrpo.core.recipes.layout_table import layout_table
from omnigrpo.core.recipes.reference import reference
from omnigrpo.core.recipes.section import Section

ROOT = Path(__file__).parents[3]
LEAVES = {
    key: field
    for key, field in recipe_keys()
    if not (isinstance(field.annotation, type) and issubclass(field.annotation, Section))
}


def test_every_key_is_described_and_tagged():
    assert [key for key, field in recipe_keys() if not field.description] == []
    tags = ({"tag": "convergence"}, {"tag": "execution"})
    assert [key for key, field in LEAVES.items() if field.json_schema_extra not in tags] == []


def test_every_key_is_read_by_something():
    """By attribute name, outside validators: a key that is only checked still does nothing."""
    folders = ("omnigrpo/core", "flows", "tasks", "pipelines", "infra")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    read = {name for file in files for name in attributes_read(ast.parse(file.read_text()))}
    assert [key for key in LEAVES if key.rpartition(".")[2] not in read] == []


def attributes_read(node):
    if isinstance(node, ast.FunctionDef) and any(
        "validator" in ast.unparse(it) for it in node.decorator_list
    ):
        return
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        yield node.attr
    for child in ast.iter_child_nodes(node):
        yield from attributes_read(child)


def test_the_manual_lists_the_keys_as_they_are():
    assert (ROOT / "docs/recipe-keys.md").read_text() == reference(), "run `make docs`"


def test_the_table_of_layouts_is_current():
    assert (ROOT / "docs/layouts.md").read_text() == layout_table(), "run `make docs`"
