"""Streams JSON Lines, JSON, CSV and Parquet files as dictionaries, tolerating the usual quirks."""

import csv
import io
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import ijson
import json5
import pyarrow as pa
import pyarrow.parquet as pq

from omnigrpo.core.data.rows import Drop, Reason, attempt, row_too_large
from omnigrpo.core.errors import UserError

type RawRecord = dict[str, Any]
type RawRecords = Iterator[tuple[int, RawRecord | Drop]]  # numbered from 1, by line where the file has lines
type HeaderTest = Callable[[Sequence[str]], bool]

TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_LINES_ABOVE_HEADER = 30
_JSON_CHUNK = 2**16
_ITEM_OVERRUN = 4  # times the row limit: up to this size an array's item is dropped, as a line would be
_TRAILING_COMMA = re.compile(r",\s*[}\]]")
_DECIMAL_COMMA = re.compile(r"-?[\d.]*\d,\d+")


class NoHeaderError(UserError):
    """No line near the top of a CSV file names the columns that its reader needs."""


def column_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().lower())


def read_records(path: Path, max_kib: int, is_header: HeaderTest) -> RawRecords:
    """Yield a file's records, choosing the parser by its suffix. `column_name` normalises the keys."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        yield from _parquet_records(path)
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


@contextmanager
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
        number = above + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)) and list(map(column_name, cells)) != header:
                    _refuse_decimal_commas(cells if delimiter != "," else (), header, is_header, name, number)
                    yield number, attempt(_csv_record, header, cells)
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


def _csv_record(header: list[str], cells: list[str]) -> RawRecord:
    stray = cells[max(index for index, column in enumerate(header, start=1) if column) :]
    if any(map(str.strip, stray)):
        raise Drop(Reason.MALFORMED, "more cells than the header has; quote text that holds the delimiter")
    return dict(zip(header, cells + [""] * len(header), strict=False))


def _parquet_records(path: Path) -> RawRecords:
    try:
        # Unbuffered, Arrow reads a whole row group of images at once.
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            batches = file.iter_batches(batch_size=32, use_threads=False)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            yield from enumerate(map(_as_record, rows), start=1)
    except (pa.ArrowException, OSError) as error:
        raise UserError(
            f"{path.name} is not a readable Parquet file ({error}). "
            "It may be cut short or a Git LFS pointer; download it again."
        ) from error
