"""A workbook's table, with its cells as people see them."""

import datetime

import openpyxl
import pytest

from mlxcluster.data import DataSettings, load_dataset
from mlxcluster.errors import InputError

TABLE = [["Prompt", "Completion"], ["a", "  b"], [], ["c", "d"]]


def read(tmp_path, sheets, number_format=None):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        if number_format:
            sheet["B2"].number_format = number_format
    book.save(tmp_path / "book.xlsx")
    return load_dataset(DataSettings(data=str(tmp_path / "book.xlsx"))).everything


def test_a_table_under_a_title_and_beside_notes(tmp_path, caplog):
    posts = [["Posts, May"], [], *([None, *row] for row in TABLE)]
    examples = read(tmp_path, {"Notes": [["Made by", "me"]], "Posts": posts})
    assert [(e.prompt, e.reference) for e in examples] == [("a", "  b"), ("c", "d")]
    assert examples[1].row.where.endswith("book.xlsx, sheet Posts, row 6")
    assert caplog.text.count("only the sheet Posts is read") == 1
    assert "Notes" in caplog.text


def test_two_tables_are_neither_merged_nor_passed_over(tmp_path):
    with pytest.raises(InputError, match=r"several sheets .*\(train, test\)"):
        read(tmp_path, {"train": TABLE, "test": TABLE})


MOMENT = datetime.datetime(2026, 3, 4, 15, 6, 7)


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (18.0, "General", "18"),
        (0.1 + 0.2, "General", "0.3"),
        (True, "General", "TRUE"),
        (7, "000", "007"),
        (2.5, "0", "3"),
        (0.256, "0.0%", "25.6%"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-1234.5, "#,##0.00_);[Red](#,##0.00)", "(1,234.50)"),
        (12, "#,##0.00\\ [$€-407]", "12.00 €"),
        (MOMENT, "mm-dd-yy", "2026-03-04"),
        (MOMENT, "dd/mm/yyyy hh:mm:ss", "04/03/2026 15:06:07"),
        (MOMENT, "[$-409]mmmm d, yyyy;@", "March 4, 2026"),
        (MOMENT.time(), "h:mm AM/PM", "3:06 PM"),
        (datetime.timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
    ],
)
def test_numbers_and_dates_read_as_they_are_shown(tmp_path, value, number_format, text):
    [example] = read(tmp_path, {"Posts": [TABLE[0], ["a", value]]}, number_format)
    assert example.reference == text
