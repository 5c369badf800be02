"""Streams JSON Lines, JSON, CSV, Parquet and Arrow files as dictionaries, tolerating the usual quirks."""

import contextlib
import csv
import io
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import ijson
import json5
import pyarrow as pa
import pyarrow.parquet as pq

from omnigrpo.core.data.rows import Drop, Reason, attempt, row_too_large
from omnigrpo.core.errors import UserError
from omnigrpo.core.example import column_name

type RawRecord = dict[str, Any]
type RawRecords = Iterator[tuple[int, RawRecord | Drop]]  # numbered from 1, by line where the file has lines
type HeaderTest = Callable[[Sequence[str]], bool]

_ARROW_KINDS = {".parquet": "Parquet", ".arrow": "Arrow"}
TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", *_ARROW_KINDS)
_LINES_ABOVE_HEADER = 30
_BATCH_ROWS = 32
_JSON_CHUNK = 2**16
_ITEM_OVERRUN = 4  # times the row limit: up to this size an array's item is dropped, as a line would be
_TRAILING_COMMA = re.compile(r",\s*[}\]]")
_DECIMAL_COMMA = re.compile(r"-?[\d.]*\d,\d+")


class NoHeaderError(UserError):
    """No line near the top of a CSV file names the columns that its reader needs."""


def read_records(path: Path, max_kib: int, is_header: HeaderTest) -> RawRecords:
    """Yield a file's records, choosing the parser by its suffix. `column_name` normalises the keys."""
    suffix = path.suffix.lower()
    if suffix in _ARROW_KINDS:
        yield from _arrow_records(path)
        return
    with path.open("rb") as file:
        if suffix in (".csv", ".tsv"):
            yield from _csv_records(file, path.name, max_kib, is_header)
        elif is_json_array(path):
            yield from json_array_records(file, path.name, "item", max_kib)
        else:
            yield from json_line_records(file, path.name, max_kib)


def is_json_array(path: Path) -> bool:
    return _head(path).startswith(b"[")


def has_json_keys(path: Path, *keys: str) -> bool:
    """Return whether a file is a JSON object that has these keys near its start."""
    head = _head(path) if path.suffix.lower() == ".json" and path.is_file() else b""
    return not head.startswith(b"[") and all(f'"{key}"'.encode() in head for key in keys)


def _head(path: Path) -> bytes:
    """Return the file's start without its BOM and zero bytes, so that UTF-16 can be searched as ASCII."""
    with path.open("rb") as file:
        return file.read(2**16).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")


@contextlib.contextmanager
def as_text(file: IO[bytes], name: str, newline: str | None = None) -> Iterator[IO[str]]:
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    try:
        yield io.TextIOWrapper(file, encoding, newline=newline)
    except UnicodeError as error:
        raise UserError(f"{name} is not UTF-8 text. Save it again with the UTF-8 encoding.") from error


def json_line_records(file: IO[bytes], name: str, max_kib: int) -> RawRecords:
    with as_text(file, name) as text:
        for number, line in enumerate(_bounded_lines(text, max_kib), start=1):
            if line is None:
                yield number, row_too_large(max_kib)
            elif line := line.strip().strip("\ufeff,"):
                yield number, attempt(_parse_line, line)


def json_array_records(file: IO[bytes], name: str, prefix: str, max_kib: int | None = None) -> RawRecords:
    """Yield an array's items. The parser builds each whole, so one far over `max_kib` is an error."""
    limit, number = max_kib * 1024 if max_kib else math.inf, 0
    unparsed = 0  # characters that were read since the last item ended

    def read(size: int) -> bytes:
        nonlocal unparsed
        if unparsed > _ITEM_OVERRUN * limit + _JSON_CHUNK:
            raise UserError(
                f"{name}, item {number + 1} is far over data.limits.row_kib ({max_kib}). Raise it."
            )
        unparsed += len(chunk := text.read(size))
        return chunk.encode()  # ijson takes only bytes

    with as_text(file, name) as text:
        try:
            items = ijson.items(SimpleNamespace(read=read), prefix, use_float=True, buf_size=_JSON_CHUNK)
            for number, item in enumerate(items, start=1):
                may_be_large, unparsed = unparsed + _JSON_CHUNK > limit, 0
                if may_be_large and _length(item) > limit:
                    yield number, row_too_large(max_kib)
                else:
                    yield number, attempt(_as_record, item)
        except ijson.JSONError as error:
            raise UserError(
                f"{name} is not valid JSON: {' '.join(str(error).split()[:40])}. "
                "Look for a trailing comma, a comment or a download cut short."
            ) from error


def _length(item: object) -> float:
    """Return the characters that an item would take as a line of JSON Lines."""
    try:
        return len(json.dumps(item, ensure_ascii=False))
    except RecursionError:
        return math.inf


def _bounded_lines(text: IO[str], max_kib: int) -> Iterator[str | None]:
    """Yield each line, or None for one that is too long, without ever holding that one in memory."""
    limit = max_kib * 1024
    while line := text.readline(limit):
        if len(line) < limit or line.endswith("\n"):
            yield line
            continue
        while line and not line.endswith("\n"):
            line = text.readline(limit)
        yield None


def _parse_line(line: str) -> RawRecord:
    try:
        try:
            return _as_record(json.loads(line, strict=False))
        except json.JSONDecodeError:
            if not _TRAILING_COMMA.search(line):
                raise
            return _as_record(json5.loads(line))  # json5 is far slower, so it comes second
    except (ValueError, RecursionError) as error:
        raise Drop(Reason.MALFORMED, f"not a JSON object on one line ({error}): {line[:60]}") from error


def _as_record(value: object) -> RawRecord:
    if not isinstance(value, dict):
        raise Drop(Reason.MALFORMED, f"not a JSON object: {str(value)[:60]}")
    return {column_name(key): item for key, item in value.items()}


def _csv_records(file: IO[bytes], name: str, max_kib: int, is_header: HeaderTest) -> RawRecords:
    csv.field_size_limit(max(csv.field_size_limit(), max_kib * 1024))
    with as_text(file, name, newline="") as text:
        lines = _csv_lines(text, name, max_kib)
        head = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
        above, delimiter, header = _find_header(head, name, is_header)
        body = itertools.chain(head[above:], lines)
        reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
        number, width = above + 1, _usual_width(head[above:], delimiter, header)
        try:
            for cells in reader:
                if any(map(str.strip, cells)) and list(map(column_name, cells)) != header:
                    _refuse_decimal_commas(cells if delimiter != "," else (), header, is_header, name, number)
                    yield number, attempt(_csv_record, header, cells, width)
                number = above + reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{name}, line {number}: {error}. Close every quoted cell, and double the quotes inside one."
            ) from error


def _csv_lines(text: IO[str], name: str, max_kib: int) -> Iterator[str]:
    for number, line in enumerate(_bounded_lines(text, max_kib), start=1):
        if line is None:  # skipping it could leave a quoted cell open
            raise UserError(f"{name}, line {number} is over data.limits.row_kib ({max_kib}). Raise it.")
        yield line


def _find_header(head: list[str], name: str, is_header: HeaderTest) -> tuple[int, str, list[str]]:
    """Return the number, delimiter and cells of the first line that names the columns needed."""
    for (number, line), delimiter in itertools.product(enumerate(head, start=1), ",;\t|"):
        cells = next(csv.reader([line.strip("\r\n")], delimiter=delimiter, skipinitialspace=True), [])
        header = [column_name(cell) for cell in cells]
        if is_header(header):
            if repeated := [column for column in header if column and header.count(column) > 1]:
                raise UserError(f"{name} has two columns named {repeated[0]!r}. Rename one.")
            return number, delimiter, header
    start = repr(head[0].strip()[:100]) if head else "nothing"
    raise NoHeaderError(
        f"{name} has no header line that names the question and answer columns; it starts with {start}. "
        "Add one, or name yours in data.columns."
    )


def _refuse_decimal_commas(
    cells: Sequence[str], header: list[str], is_header: HeaderTest, name: str, number: int
) -> None:
    for column, cell in zip(header, cells, strict=False):
        if _DECIMAL_COMMA.fullmatch(cell.strip()) and not is_header([c for c in header if c != column]):
            raise UserError(
                f"{name}, line {number}: {cell!r} may be a decimal, thousands or a list. "
                "Write decimals with a point, thousands without a comma, and lists as '1, 2'."
            )


def _usual_width(lines: list[str], delimiter: str, header: list[str]) -> int:
    """Return how many cells a row may have: the header's, or more if every row ends in a delimiter."""
    with contextlib.suppress(csv.Error):  # the reader reports it, with its line
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        whole = rows[:-1] if len(lines) > _LINES_ABOVE_HEADER // 2 else rows  # the last may be cut short
        widths = [len(cells) for cells in whole if any(map(str.strip, cells))]
        return max(len(header), min(widths)) if len(widths) > 1 else len(header)
    return len(header)


def _csv_record(header: list[str], cells: list[str], width: int) -> RawRecord:
    stray = cells[max(index for index, column in enumerate(header, start=1) if column) :]
    if len(cells) > width or any(map(str.strip, stray)):
        raise Drop(Reason.MALFORMED, "more cells than the header has; quote text that holds the delimiter")
    return {name: cell for name, cell in zip(header, cells + [""] * len(header), strict=False) if name}


def _arrow_records(path: Path) -> RawRecords:
    try:
        with _arrow_batches(path) as (schema, batches):
            classes = _class_names(schema)
            slices = (
                it.slice(start, _BATCH_ROWS) for it in batches for start in range(0, len(it), _BATCH_ROWS)
            )
            for number, row in enumerate((row for it in slices for row in it.to_pylist()), start=1):
                named = {it: names.get(row[it]) for it, names in classes.items() if it in row}
                yield number, _as_record(row | named)
    except (pa.ArrowException, OSError) as error:
        raise UserError(
            f"{path.name} is not a readable {_ARROW_KINDS[path.suffix.lower()]} file ({error}). "
            "It may be cut short or a Git LFS pointer; download it again."
        ) from error


@contextlib.contextmanager
def _arrow_batches(path: Path) -> Iterator[tuple[pa.Schema, Iterable[pa.RecordBatch]]]:
    if path.suffix.lower() == ".parquet":
        # Unbuffered, Arrow reads a whole row group of images at once.
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file.schema_arrow, file.iter_batches(batch_size=_BATCH_ROWS, use_threads=False)
        return
    with pa.memory_map(str(path)) as mapped:
        if mapped.read_at(6, 0) == b"ARROW1":
            whole = pa.ipc.open_file(mapped)
            yield whole.schema, map(whole.get_batch, range(whole.num_record_batches))
        else:  # `save_to_disk` writes streams
            yield (stream := pa.ipc.open_stream(mapped)).schema, stream


def _class_names(schema: pa.Schema) -> dict[str, dict[int, str]]:
    """Return the names of the classes in each column that `datasets` has stored as their indexes."""
    features = (
        json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    )
    labels = {
        name: it for name, it in features.items() if isinstance(it, dict) and it.get("_type") == "ClassLabel"
    }
    return {name: dict(enumerate(it["names"])) for name, it in labels.items() if it.get("names")}
