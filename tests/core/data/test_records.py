import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnigrpo.core.data.prompts import place_images
from omnigrpo.core.data.records import read_records
from omnigrpo.core.data.rows import Drop, Reason
from omnigrpo.core.errors import UserError
from tests.support.data import seeded, write

ROWS = [
    {"question": 'Is "é", or ü, here?', "answer": "1.5"},
    {"question": "Two\nlines; one cell", "answer": "no"},
]
CSV = 'question,answer\n"Is ""é"", or ü, here?",1.5\n"Two\nlines; one cell",no\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(folder, name, content, max_kib=64):
    records = read_records(write(folder / name, content), max_kib, {"question", "answer"}.issubset)
    return [record for _, record in records]


def redelimited(delimiter):
    return (
        CSV.replace('",', f'"{delimiter}').replace(f'""{delimiter}', '"",').replace("n,a", f"n{delimiter}a")
    )


@pytest.mark.parametrize(
    ("name", "content"),
    {
        "clean": ("a.csv", CSV),
        "BOM": ("a.csv", CSV.encode("utf-8-sig")),
        "UTF-16": ("a.csv", CSV.encode("utf-16")),
        "CRLF": ("a.csv", CSV.replace("\n", "\r\n")),
        "semicolons": ("a.csv", redelimited(";")),
        "tabs": ("a.tsv", redelimited("\t")),
        "Excel's hint": ("a.CSV", "sep=;\n" + redelimited(";")),
        "header case": ("a.csv", CSV.replace("question,answer", " Question , ANSWER")),
        "empty rows": ("a.csv", "\n" + CSV.replace("1.5\n", "1.5\n\n,\n") + ",\n\n"),
        "title": ("a.csv", "Questions, by the team\n\n" + CSV),
        "trailing commas": ("a.csv", CSV.replace("answer\n", "answer,\n").replace("1.5", "1.5,")),
        "two files joined": ("a.csv", CSV.replace("1.5\n", "1.5\nquestion,answer\n")),
        "lines": ("a.jsonl", LINES),
        "lines, BOM and CRLF": ("a.jsonl", LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        "lines, UTF-16": ("a.jsonl", LINES.encode("utf-16")),
        "lines, key case": ("a.jsonl", LINES.replace("answer", "Answer")),
        "lines, trailing commas": ("a.jsonl", LINES.replace("}\n", ",},\n")),
        "array": ("a.json", json.dumps(ROWS, indent=2).encode("utf-8-sig")),
        "array, UTF-16": ("a.jsonl", json.dumps(ROWS).encode("utf-16")),
    }.values(),
)
def test_files_as_people_save_them_give_the_clean_rows(name, content, tmp_path):
    records = read(tmp_path, name, content)
    assert [{key: record[key].replace("\r\n", "\n") for key in ROWS[0]} for record in records] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("a.csv", "What is it?,3\n", "no header line"),
        ("a.csv", "", "no header line"),
        ("a.csv", "question,answer,Answer\n", "two columns named 'answer'"),
        ("a.csv", 'question,answer\nFine,1\n"Unclosed,2\nSwallowed,3\n', "line 3: .*Close every quoted cell"),
        ("a.csv", "question;answer\nHow long?;1,5\n", "line 2: '1,5' may be a decimal"),
        ("a.csv", f"question,answer\n{'x' * 70_000},1\n", "line 2 is over data.limits.row_kib"),
        ("a.json", json.dumps(ROWS)[:-1] + ",]", "trailing comma"),
        ("a.parquet", "version https://git-lfs", "Git LFS pointer"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_files_that_cannot_be_read_safely_are_refused_with_the_cause(name, content, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, name, content)


def test_one_bad_line_costs_only_itself(tmp_path):
    lines = ["A title", "3", '{"question": "cut', "{" * 5000 + ",}", json.dumps({"question": "x" * 70_000})]
    *bad, first, second = read(tmp_path, "a.jsonl", "\n".join(lines) + "\n" + LINES)
    assert [drop.reason for drop in bad] == [Reason.MALFORMED] * 4 + [Reason.ROW_TOO_LARGE]
    assert [first, second] == ROWS


def test_an_unquoted_comma_does_not_shift_the_answer(tmp_path):
    (record,) = read(tmp_path, "a.csv", "question,answer\nOf red, green and blue?,red\n")
    assert record.reason == Reason.MALFORMED


cells = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"), max_size=12).map("x{}".format)
tables = st.lists(st.fixed_dictionaries({"question": cells, "answer": cells}), max_size=5)


@seeded
@given(
    tables,
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8-sig", "utf-16"]),
)
def test_any_table_survives_being_written_and_read(tmp_path_factory, rows, delimiter, newline, encoding):
    writer = csv.DictWriter(
        text := io.StringIO(),
        ["question", "answer"],
        delimiter=delimiter,
        lineterminator=newline,
        quoting=csv.QUOTE_ALL,
    )
    writer.writeheader()
    writer.writerows(rows)
    folder = tmp_path_factory.getbasetemp()
    assert read(folder, "any.csv", text.getvalue().encode(encoding)) == rows
    lines = newline.join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert read(folder, "any.jsonl", lines.encode(encoding)) == rows


fragments = st.sampled_from(
    [b"question", b"answer", b",", b";", b'"', b"\n", b"\r", b"{", b"}", b"[", b"]", b":"]
)


@seeded
@given(
    st.lists(fragments | st.binary(max_size=3)).map(b"".join),
    st.sampled_from([b"", b"question,answer\n", b"["]),
)
def test_any_bytes_give_rows_or_a_message(tmp_path_factory, body, start):
    for name in ("any.csv", "any.jsonl"):
        try:
            records = read(tmp_path_factory.getbasetemp(), name, start + body)
        except UserError as error:
            assert name in str(error)
        else:
            assert all(isinstance(record, dict | Drop) for record in records)


@seeded
@given(
    st.lists(st.sampled_from(["<image>", "<image_1>", "<image 2>", "<image3>", "what"])), st.integers(0, 3)
)
def test_every_image_gets_exactly_one_placeholder(pieces, count):
    try:
        question, images = place_images(" ".join(pieces), range(count))
    except Drop as drop:
        assert drop.reason in (Reason.PLACEHOLDERS, Reason.NO_QUESTION)
    else:
        assert question.count("<image") == question.count("<image>") == count
        assert sorted(images) == list(range(count))


@pytest.mark.parametrize("limit", [1, 300])
def test_an_array_keeps_to_the_row_limit_as_lines_do(limit, tmp_path):
    rows = [{"question": "é" * size, "answer": "1"} for size in (limit * 1024 - 40, limit * 1024, 5)] * 2
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    for name, content in (("a.jsonl", lines), ("a.json", json.dumps(rows, ensure_ascii=False))):
        found = [it.reason if isinstance(it, Drop) else it for it in read(tmp_path, name, content, limit)]
        assert found == [rows[0], Reason.ROW_TOO_LARGE, rows[2]] * 2


def test_an_item_far_over_the_limit_is_refused_before_its_end_is_read(tmp_path):
    with pytest.raises(UserError, match=r"item 2 is far over data.limits.row_kib \(64\)"):
        read(tmp_path, "a.json", '[{"answer": 1}, {"question": "' + "x" * 2**20)
