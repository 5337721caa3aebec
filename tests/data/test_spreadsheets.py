"""A workbook reads as the sheet shows it."""

from datetime import date, datetime

import openpyxl
import pytest

from tests.helpers.launch import INPUTS, lines, script
from utils_common import UserError
from utils_common.data.csv_files import Layout
from utils_common.data.excel_formats import as_shown
from utils_common.data.sources import file_source
from utils_common.data.text_files import BadRows


def rows(path):
    return list(file_source(path, Layout()).rows(["label", "prompt", "completion"], BadRows()))


def test_a_merged_cell_counts_for_all_its_rows():
    sheet, table = (rows(INPUTS / f"glue/merged_cells.{kind}") for kind in ("xlsx", "csv"))
    assert [row.cells for row in sheet] == [row.cells for row in table]


def test_numbers_and_dates_read_as_they_are_shown():
    assert [row.text("completion") for row in rows(INPUTS / "chat/formats.xlsx")] == [
        "15%",
        "00501",
        "2024-03-01",
    ]


@pytest.mark.parametrize(
    ("value", "form", "shown"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (2.675, "0.00", "2.68"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (0.075, "0.0%", "7.5%"),
        (3, '0" kg"', "3 kg"),
        (datetime(2024, 3, 1, 9, 5), "d/m/yyyy h:mm", "1/3/2024 9:05"),
        (date(2024, 3, 1), "DD\\.MM\\.YY;@", "01.03.24"),
        (date(2024, 3, 1), "mm-dd-yy", None),
        (date(2024, 3, 1), "d mmm yyyy", None),
        (0.5, "# ?/?", None),
    ],
)
def test_formats(value, form, shown):
    assert as_shown(value, form) == shown


def test_an_uncertain_format_is_refused_by_cell_but_only_where_it_is_used(tmp_path):
    sheet = (book := openpyxl.Workbook()).active
    for line in (["Answers"], ["prompt", "completion"], ["When?", date(2024, 3, 1)]):
        sheet.append(line)
    sheet.merge_cells("A1:B1")
    sheet["B3"].number_format = "mm-dd-yy"
    book.save(tmp_path / "a.xlsx")
    (row,) = rows(tmp_path / "a.xlsx")
    assert row.text("prompt") == "When?"
    with pytest.raises(UserError, match="the cell B3"):
        row.text("completion")


def test_a_score_keeps_the_digits_that_its_format_hides(models, tmp_path):
    sheet = (book := openpyxl.Workbook()).active
    for line in (["text", "label"], ["good", 3.6], ["bad", 0.15]):
        sheet.append(line)
    sheet["B2"].number_format, sheet["B3"].number_format = "0", "0%"
    book.save(tmp_path / "a.xlsx")
    command = f"--model_name_or_path {models}/bert --allow_random_head --do_regression --do_eval"
    script("glue", f"{command} --validation_file {tmp_path}/a.xlsx --output_dir {tmp_path}/o").ok()
    assert [one["label"] for one in lines(tmp_path / "o/eval_predictions.jsonl")] == [3.6, 0.15]
