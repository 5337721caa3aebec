"""A file as people really save it reads as the clean one does, or gets a message that names the cause."""

import csv
import gzip
import io
import json
import random

import datasets
import pandas
import pytest

from utils_common import UserError
from utils_common.data.cells import as_name, as_number
from utils_common.data.csv_files import Layout
from utils_common.data.sources import file_source
from utils_common.data.text_files import MAX_ROW_CHARACTERS, BadRows

ROWS = [
    {"text": 'Café, and a 27" screen; nice', "label": "good"},
    {"text": "NA", "label": "007"},
    {"text": "two\nlines", "label": "null"},
]
FRAME = pandas.DataFrame(ROWS)
CLEAN = FRAME.to_csv(index=False)
LINES = FRAME.to_json(orient="records", lines=True)


def read(folder, name, content, bad_rows=None, **layout):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = file_source(folder / name, Layout(**layout)).rows({"text", "label"}, bad_rows or BadRows())
    return [row.cells for row in rows]


SAME = {
    "clean.csv": CLEAN,
    "mark.csv": "\ufeff" + CLEAN,
    "windows.CSV": CLEAN.replace("\n", "\r\n"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": FRAME.to_csv(index=False, sep=";"),
    "excel-hint.csv": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "header.csv": CLEAN.replace("text,label", " Text ,LABEL"),
    "empty-rows.csv": "\n" + CLEAN.replace("NA,", "\n,\n  \nNA,") + ",\n\n",
    "title.csv": '"Reviews, March",\n,\n' + CLEAN,
    "index.csv": FRAME.to_csv(),
    "index-twice.csv": pandas.read_csv(
        io.StringIO(FRAME.to_csv()), keep_default_na=False, dtype=str
    ).to_csv(),
    "empty-column.csv": FRAME.assign(**{"": ""}).to_csv(index=False),
    "all-quoted.csv": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "tabs.tsv": FRAME.to_csv(index=False, sep="\t"),
    "tabs.csv": FRAME.to_csv(index=False, sep="\t"),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "lines.jsonl": LINES,
    "lines.json": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "list.jsonl": json.dumps(ROWS, indent=1),
    "data.json": json.dumps({"version": 1, "data": ROWS}),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    **{f"{way}.json": FRAME.to_json(orient=way) for way in ("records", "columns", "index", "split")},
    "table.parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_reads_as_the_clean_one(tmp_path, name):
    assert read(tmp_path, name, SAME[name]) == ROWS


def test_flags_cover_odd_files(tmp_path):
    for encoding in ("cp1252", "utf-16"):
        assert read(tmp_path, "a.csv", CLEAN.encode(encoding), encoding=encoding) == ROWS
    assert read(tmp_path, "a.dat", FRAME.to_csv(index=False, sep="~"), delimiter="~") == ROWS
    assert (
        read(tmp_path, "a.csv", FRAME.to_csv(index=False, header=False), column_names=("Text", "label"))
        == ROWS
    )


def test_a_saved_data_set_folder(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path)
    assert [row.cells for row in file_source(tmp_path, Layout()).rows((), BadRows())] == ROWS


def test_stray_quotes_in_a_tsv_file_never_join_rows(tmp_path):
    texts = ['"Wonderful, she said', "plain", 'a screen of 27"']
    content = "text\tlabel\n" + "".join(f"{text}\tgood\n" for text in texts)
    with pytest.raises(UserError, match="--quotechar"):  # one row with a long cell fits as well
        read(tmp_path, "a.tsv", content)
    assert [row["text"] for row in read(tmp_path, "a.tsv", content, quotechar="")] == texts
    assert len(read(tmp_path, "a.tsv", content.replace('27"', '27" wide'))) == 3


def test_a_row_is_never_taken_for_the_header(tmp_path):
    rows = read(tmp_path, "a.csv", "words,kind\nhello,text\nwhat,label\n")
    assert rows == [{"words": "hello", "kind": "text"}, {"words": "what", "kind": "label"}]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_whatever_a_csv_writer_writes_comes_back(tmp_path, delimiter):
    chance = random.Random(0)
    for _ in range(150):
        cells = ["x" + "".join(chance.choices('ab ,;\t"\né', k=chance.randrange(6))) for _ in range(6)]
        rows = [{"text": text, "label": label} for text, label in zip(cells[::2], cells[1::2], strict=True)]
        content = pandas.DataFrame(rows).to_csv(index=False, sep=delimiter)
        if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            continue  # it may look like whole rows with stray quotes, and is then read as those
        assert read(tmp_path, "a.csv", content) == rows, content


BAD = {
    "bytes.csv": (CLEAN.encode("cp1252"), "is not utf-8 text.*--encoding"),
    "wide.csv": (CLEAN.encode("utf-16"), "is not utf-8 text.*--encoding"),
    "unmarked.csv": (CLEAN.encode("ascii", "ignore").decode().encode("utf-16-le"), "is not utf-8 text"),
    "comma.csv": ("text,label\nfine,good\nwarm, funny,good\n", "line 3: 3 cells.*double quotes"),
    "short.csv": ("text,label\nfine,good\nno label\n", "line 3: 1 cells"),
    "quote.csv": ('text,label\n"never closed,good\nnext,bad\n', "line 2: a double quote"),
    "twice.csv": ("text,Text,label\na,b,c\n", "two columns are called 'text'"),
    "joined.csv": (CLEAN + CLEAN, "line 6: this repeats the header"),
    "cut.csv.gz": (gzip.compress(CLEAN.encode())[:-9], "cannot be read"),
    "broken.jsonl": (LINES + '{"text": \n', "line 4: this is not valid JSON"),
    "broken.json": ('[\n{"text": "a"},\n]', "line 3: this is not valid JSON"),
    "values.jsonl": (LINES + "3\n", "line 4: a row must be a JSON object"),
    "deep.jsonl": ('{"text": ' + "[" * 60 + "]" * 60 + "}", "50 levels"),
    "deeper.json": ("[" * 100_000, "50 levels"),
    "long.csv": ("text\n" + "a" * (MAX_ROW_CHARACTERS + 5), "line 2: a row may hold 10,000,000"),
    "false.parquet": (CLEAN, "as Parquet"),
    "sheet.ods": (CLEAN, "Save it as .csv"),
    "sheet.xlsx": (CLEAN, "as a workbook"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_gets_its_name_and_the_cause(tmp_path, name):
    with pytest.raises(UserError, match=f"{name}.*{BAD[name][1]}"):
        read(tmp_path, name, BAD[name][0])


def test_skipped_rows_are_counted_but_an_open_quote_is_never_skipped(tmp_path):
    bad_rows = BadRows(skip=True)
    assert read(tmp_path, "a.csv", CLEAN + "one,too,many\nfew\n", bad_rows) == ROWS
    assert bad_rows.count == 2 and "line 6" in bad_rows.first
    with pytest.raises(UserError, match="double quote"):
        read(tmp_path, "a.csv", BAD["quote.csv"][0], BadRows(skip=True))


def test_a_long_real_cell_is_within_the_limit(tmp_path):
    assert len(read(tmp_path, "a.csv", f"text,label\n{'word ' * 60_000},good\n")[0]["text"]) == 300_000


def test_numbers_as_people_write_them():
    assert [as_number(text) for text in ("3,8", " 3.8 ", "-1e2", "nan", "1_0", "")] == [
        3.8,
        3.8,
        -100,
        None,
        None,
        None,
    ]
    assert [as_name(value) for value in ("1.0", 1.0, " 1,0", "007", "1.5", "1,000")] == [
        "1",
        "1",
        "1",
        "007",
        "1.5",
        "1,000",
    ]


def test_a_whole_json_file_has_a_limit_after_decompression(tmp_path, monkeypatch):
    monkeypatch.setattr("utils_common.data.json_files.MAX_WHOLE_CHARACTERS", 5000)
    assert read(tmp_path, "a.json.gz", gzip.compress(json.dumps(ROWS).encode())) == ROWS
    with pytest.raises(UserError, match="may hold 5,000 characters.*JSON Lines"):
        read(tmp_path, "a.json.gz", gzip.compress(json.dumps(ROWS * 100).encode()))


def test_the_header_check_does_not_compare_every_pair_of_columns(tmp_path, monkeypatch):
    comparisons = []

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return str.__eq__(self, other)

    monkeypatch.setattr("utils_common.data.csv_files.column_key", Name)
    header = ",".join(f"c{number}" for number in range(500))
    assert len(read(tmp_path, "a.csv", f"{header}\n{header.upper()}\n")[0]) == 500
    assert len(comparisons) < 2000
