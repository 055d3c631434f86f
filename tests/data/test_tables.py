import csv
import gzip
import io
import json
import math

import pyarrow
import pyarrow.parquet
import pytest

from rollmesh.data import tables
from rollmesh.data.tables import Columns, read_json, read_rows
from rollmesh.errors import InputError

COLUMNS = Columns(("question", "db_id"), ("note",), aliases={"problem": "question"})
PAIRS = [('Zoë said "a, b; c"\nand ${HOME}', "one"), ("Plain?", "two")]
ROWS = [{"question": question, "db_id": name} for question, name in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("question", "db_id"), rows=PAIRS):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def read(tmp_path, name, content, encoding=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row.text("question"), row.text("db_id")) for row in read_rows(tmp_path / name, COLUMNS, encoding)]


SAME = {
    "commas.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.tsv": table("\t"),
    "tabs.txt": table("\t"),
    "header.csv": table(header=(" Question ", "DB ID")),
    "alias.csv": table(header=("Problem", "db-id")),
    "titles.csv": "sep=;\nExport, May\n\n" + table(";"),
    "metadata.csv": "Exported by,Ada\nRows,2\n\n" + table("\t"),
    "two-row-header.csv": "Task,Database\n" + table(),
    "comma-in-a-name.csv": table(";", ("question", "db_id", "Price, EUR"), [(*pair, "2,5") for pair in PAIRS]),
    "bars.csv": table("|"),
    "blank.csv": "\n" + table(rows=[(), PAIRS[0], ("", " "), PAIRS[1], (), ()]),
    "joined.csv": table(rows=PAIRS[:1]) + table(rows=PAIRS[1:]),
    "more-columns.csv": table(header=("", "question", "db_id", ""), rows=[(7, *pair, "") for pair in PAIRS]),
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "blank.jsonl": "\n" + LINES.replace("}\n", "}\n \n{}\n"),
    "keys.jsonl": LINES.replace('"question"', '"Question "').replace("db_id", "dbId"),
    "list.json": json.dumps(ROWS, indent=2),
    "trailing-comma.json": json.dumps(ROWS)[:-1] + ",]",
    "joined.jsonl": LINES.replace("\n{", "\n\ufeff{"),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({key: {str(n): row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]}),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_rows_however_they_were_saved(tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"):
        for newline in ("\n", "\r\n", "\r"):
            assert read(tmp_path, name, SAME[name].replace("\n", newline).encode(encoding)) == PAIRS
    assert read(tmp_path, f"{name}.gz", gzip.compress(SAME[name].encode())) == PAIRS


def test_parquet(tmp_path):
    columns = {"Question": [PAIRS[0][0], None, PAIRS[1][0]], "db_id": ["one", None, "two"], "other": [1, 2, 3]}
    pyarrow.parquet.write_table(pyarrow.table(columns), data := io.BytesIO())
    assert read(tmp_path, "a.parquet", data.getvalue()) == PAIRS
    with pytest.raises(InputError, match=r"b\.parquet: this Parquet file is broken"):
        read(tmp_path, "b.parquet", data.getvalue()[:-20])


def test_json_keeps_every_number_that_python_writes(tmp_path):
    notes = [math.nan, math.inf, 10**30, 7, 7.0, "007"]
    (path := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({**ROWS[1], "note": note}) for note in notes))
    rows = list(read_rows(path, COLUMNS))
    assert [repr(row.values["note"]) for row in rows] == list(map(repr, notes))
    assert rows[0].text("note", "blank") == "blank"


def test_a_byte_order_mark_overrides_the_encoding(tmp_path):
    for encoding in ("utf-8-sig", "utf-16"):
        assert read(tmp_path, "a.csv", table().encode(encoding), "cp1252") == PAIRS


def test_a_whole_json_file_is_decoded_as_rows_are(tmp_path):
    (path := tmp_path / "a.json").write_bytes('{\n"a": "Zoë"}'.encode("cp1252"))
    assert read_json(path, "cp1252") == {"a": "Zoë"}
    with pytest.raises(InputError, match=r"a\.json: line 2: this is not UTF-8 text"):
        read_json(path)


def test_an_eight_bit_encoding_is_named_and_not_guessed(tmp_path):
    with pytest.raises(InputError, match=r"a\.csv: line 2: this is not UTF-8 text.*encoding"):
        read(tmp_path, "a.csv", table().encode("cp1252"))
    assert read(tmp_path, "a.csv", table().encode("cp1252"), "cp1252") == PAIRS


@pytest.mark.parametrize("chunk", range(3, 40))
def test_json_reads_the_same_wherever_a_chunk_ends(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(tables, "_CHUNK", chunk)
    rows = [{**row, "x": [True, None, -1.5e-7, "\U0001f600"]} for row in ROWS]
    assert read(tmp_path, "a.json", json.dumps(rows, indent=1)) == PAIRS
    assert [row.where[-7:] for row in read_rows(tmp_path / "a.json", COLUMNS)] == [" line 2", "line 12"]


BROKEN = [
    ("a.csv", "", "the file is empty"),
    ("a.csv", "\nquestion;base\nq;d\n", "line 2: there is no 'db_id' among 'question', 'base'"),
    ("a.csv", "question,db_id,Question\n", "line 1: 'question' is there twice"),
    ("a.csv", 'question,db_id\n"two\nlines",d\nq, or not,d\n', "line 4: the row has more cells"),
    ("a.csv", 'question,db_id\nq,d\n"q,d\nq,d\n', "line 3: a quote is not closed"),
    ("a.csv", "question,db_id\n\nq\n", "line 3: 'db_id' is empty"),
    ("a.csv", b"question,db_id\n" + b"q,d\n" * 20_000 + b"\xe9,d\n", "line 20002: this is not UTF-8"),
    ("a.json", LINES + "{'question': 1}\n", "line 3: this is not JSON"),
    ("a.json", LINES + '{"question": "q"\n' + LINES, "line 3: this is not JSON"),
    ("a.json", LINES + '{"question": "q\n' + LINES, "line 3: this is not JSON"),
    ("a.json", LINES + '{"question": "q"}', "line 3: there is no 'db_id'"),
    ("a.json", '{"question": "q", "db_id": "d", "db_id": "e"}', "line 1: 'db_id' is there twice"),
    ("a.json", '\n{"question": ["q"], "db_id": "d"}', "line 2: 'question' should be text"),
    ("a.json", '[\n"q"]', "line 2: a row should be an object"),
    ("a.json", json.dumps(ROWS)[:-1], "line 1: the file ends before its list does"),
    ("a.json", '{"a":' * 100_000, "its values are nested too deeply"),
    ("a.xlsx", b"PK\x03\x04rest", "this is a spreadsheet"),
    ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "this is a Git LFS pointer"),
    ("a.csv.gz", gzip.compress(table().encode())[:-12], "Compressed file ended"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=range(len(BROKEN)))
def test_a_broken_file_is_refused_with_its_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(InputError) as refusal:
        read(tmp_path, name, content)
    assert str(refusal.value).startswith(f"{tmp_path / name}: {message}")


def test_a_row_has_a_largest_size(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROW", 100_000)
    with pytest.raises(InputError, match="line 1: the row is longer than 100,000"):
        read(tmp_path, "a.json", json.dumps({"question": "q" * 500_000}))
