"""Parses YAML without guessing the types of scalars, and explains its errors."""

from typing import Any, ClassVar

import yaml

from omnigrpo.core.errors import UserError

KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for pydantic, which knows their types.

    YAML's own guesses make `1e-5` a string, `010` eight, and a commit `1234567` a number.
    """

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def parse_yaml(data: bytes, problems: list[str]) -> Any:
    """Parse UTF-8 or UTF-16. Repeated keys, of which YAML silently keeps the last, go to `problems`."""
    try:
        problems += _repeated_keys(yaml.compose(data, _TextLoader))
        return yaml.load(data, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise UserError(line + _cause(error, data)) from None
    except yaml.reader.ReaderError as error:
        raise UserError(f"it is not UTF-8 text (at byte {error.position}); save it as UTF-8") from None
    except RecursionError:
        raise UserError("it nests too deeply, or an alias contains itself") from None


def _cause(error: yaml.MarkedYAMLError, data: bytes) -> str:
    if "'\\t'" in str(error.problem):
        return "YAML does not allow a tab here; use spaces"
    if "'`'" in str(error.problem):
        return "a backtick is not YAML; remove any ``` lines"
    reason = ", ".join(filter(None, (error.context, error.problem)))
    if "\N{NO-BREAK SPACE}".encode() in data:
        return f"{reason}; the file has no-break spaces, so replace them with plain ones"
    return f"{reason}; check the indentation and quotes"


def _repeated_keys(node: yaml.Node | None) -> list[str]:
    if isinstance(node, yaml.SequenceNode):
        return [problem for item in node.value for problem in _repeated_keys(item)]
    if not isinstance(node, yaml.MappingNode):
        return []
    problems = []
    first_lines: dict[str, int] = {}
    for key, value in node.value:
        name, line = str(key.value), key.start_mark.line + 1
        if name in first_lines:
            problems.append(f"{name}: set twice, on lines {first_lines[name]} and {line}; keep one")
        first_lines[name] = line
        problems += _repeated_keys(value)
    return problems
