"""One table in the formats and spellings that people save it in."""

import json

import openpyxl
import pytest

from tests.support.tables import labels_of, noted, read, refused, touch, write

TRUTH = {"a.jpg": "red fox", "b.jpg": "dog", "my c.jpg": "dog", "d.jpg": "red fox"}
ROWS = "".join(f"{name},{label}\n" for name, label in TRUTH.items())
CSV = f"file,label\n{ROWS}"
RECORDS = [{"file_name": name, "label": label} for name, label in TRUTH.items()]
SAVED = {
    "plain": CSV,
    "no header": ROWS,
    "unknown headers": f"Bild,Tier\n{ROWS}",
    "upper case": CSV.replace("file,label", "FILE NAME,Label").replace("jpg", "JPG"),
    "bom and crlf": "\ufeff" + CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "utf-16 and tabs": CSV.replace(",", "\t").encode("utf-16"),
    "semicolons": "sep=;\n" + CSV.replace(",", ";").replace("\n", ";;\n;;;\n"),
    "bars": CSV.replace(",", " | "),
    "spaces": ROWS.replace(",", " "),
    "spaces and header": CSV.replace(",", "   "),
    "quotes": '"' + CSV.replace(",", '", "').replace("\n", '"\n"')[:-1],
    "stray quote": CSV.replace("label", "label,remark").replace("dog\n", 'dog,"odd\n', 1),
    "titles": f"Pets of 2024\nName:,Ann\n\n{CSV}",
    "titles above unknown headers": f"Name:,Ann\nBild,Tier\n{ROWS}",
    "title and no header": f"All my labels\n{ROWS}",
    "joined files": CSV.replace("my c", "file,label\nmy c"),
    "label first": "".join(f"{label},{name}\n" for name, label in TRUTH.items()),
    "index": ",file,label\n" + "".join(f"{n},{r}\n" for n, r in enumerate(ROWS.splitlines())),
    "R": "file,label\n" + "".join(f"{n},{r}\n" for n, r in enumerate(ROWS.splitlines(), 1)),
    "cell of two lines": CSV.replace("label", "label,remark").replace("dog\n", 'dog,"a\nb,c"\n'),
    "no extensions": CSV.replace(".jpg", ""),
    "no extensions, titles": "Export 2024,by Ann\n" + CSV.replace(".jpg", ""),
    "other extensions": CSV.replace(".jpg", ".dcm"),
    "windows": "".join(f"C:\\My Pets\\{row}\n" for row in ROWS.splitlines()),
    "urls": "".join(f"https://x.org/{n.replace(' ', '%20')}?s=1,{c}\n" for n, c in TRUTH.items()),
    "json lines": "\n\n".join(map(json.dumps, RECORDS)),
    "json list": json.dumps(RECORDS, indent=1),
    "json map": json.dumps(TRUTH),
    "json map to records": json.dumps({n: {"by": "Al", "label": c} for n, c in TRUTH.items()}),
    "cp1252 in another column": (
        CSV.replace("label", "label,remark").replace("dog", "dog,très").encode("cp1252")
    ),
}


@pytest.fixture(autouse=True)
def images():
    touch("data", TRUTH)


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_table_gives_the_clean_result(content, monkeypatch):
    write("data/t.csv", content)
    small = read()
    monkeypatch.setattr("ringdance.data.tables.text_tables._LARGE_BYTES", 0)
    for data in (small, read()):
        assert labels_of(data) == TRUTH
        assert not any("without a file" in note for note in data.notes)


@pytest.mark.parametrize("large_bytes", [0, 10**6])
def test_rows_are_numbered_as_a_spreadsheet_shows_them(large_bytes, monkeypatch):
    monkeypatch.setattr("ringdance.data.tables.text_tables._LARGE_BYTES", large_bytes)
    write("data/t.csv", f'Pets\n\n{CSV}\n"x,y.jpg",dog'.replace("\n", "\r\n"))
    noted(read(), '1 row(s) without a file, which are left out: "x,y.jpg" (row 9)')


def write_workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("data/t.xlsx")


def test_a_workbook_keeps_its_row_numbers_and_whole_numbers():
    touch("data", "0017.jpg")
    rows = [[], ["Pets"], [None, "id", "class"], [None, "a", 1], [None, 17, 2.0], [None, "x", 1]]
    write_workbook(about=[["Made by", "Ann"]], pets=rows)
    data = read()
    assert labels_of(data) == {"0017.jpg": "2", "a.jpg": "1"}
    noted(data, "sheet pets", '"x" (row 6)')


def test_a_merged_cell_holds_for_each_of_its_rows():
    write_workbook(pets=[["file", "label"], ["a.jpg", "cat"], ["b.jpg"], ["d.jpg", "dog"]])
    book = openpyxl.load_workbook("data/t.xlsx")
    book["pets"].merge_cells("B2:B3")
    book.save("data/t.xlsx")
    assert labels_of(read()) == {"a.jpg": "cat", "b.jpg": "cat", "d.jpg": "dog"}


def test_sheets_are_splits_or_the_run_asks():
    one, other = ([["file", "label"], *rows] for rows in ([*TRUTH.items()][:2], [("d.jpg", "dog")]))
    write_workbook(train=one, val=other)
    assert labels_of(read(), "val") == {"d.jpg": "dog"}
    write_workbook(may=one, june=other)
    refused("sheet may", "sheet june", "a file of its own")


@pytest.mark.parametrize(
    ("word", "encoding"), [("ねこ", "cp932"), ("кот", "cp1251"), ("é", "cp1252")]
)
def test_a_class_in_a_code_page_is_never_guessed(word, encoding):
    write("data/t.csv", CSV.replace("dog", word).encode(encoding))
    refused("row 3 of data/t.csv", "Save the table as UTF-8")


def test_a_header_in_a_code_page_gives_the_cause():
    write("data/t.csv", CSV.replace("label", "種類").encode("cp932"))
    refused('no column "種類"', "Save the table as UTF-8", label_column="種類")


def test_a_file_name_in_cp1252_is_proved_by_its_file():
    touch("data", ["cafe\u0301.jpg", "кот.jpg"])
    write("data/t.csv", f"{CSV}café.jpg,dog".encode("cp1252"))
    assert labels_of(read())["cafe\u0301.jpg"] == "dog"
    write("data/t.csv", f"{CSV}кот.jpg,dog".encode("cp1251"))
    refused("row 6", "UTF-8")


@pytest.mark.parametrize(
    ("content", "phrases"),
    [
        ("", ["has no rows"]),
        (CSV.encode("utf-16-le"), ["UTF-8"]),
        (b"PK\x03\x04 cut short", ["not a whole workbook"]),
        ('{"file": "a.jpg", "label": 1}\n{"file": "b', ["line 2", '{"file": "b']),
        ('{"images": [], "annotations": []}', ["COCO"]),
        (CSV.replace("dog", "dog,big", 1), ["row 3", '"big" has no column', "--multi-label"]),
        ("file,label\nx.jpg,cat\n", ['row 2 has "x.jpg"', "such as a.jpg"]),
        ("file,p,q\na.jpg,1,0\nb.jpg,0,1\nfile,q,p\nd.jpg,1,0\n", ["second header", "row 4"]),
        ("file\na.jpg\nb.jpg\n", ["no column of labels, but only the files' names"]),
        ("file,label\na.jpg,cat\nb.jpg,cat\n", ['only the class "cat"']),
    ],
)
def test_a_table_that_cannot_serve_gives_the_cause(content, phrases):
    write("data/t.csv", content)
    refused("data/t.csv", *phrases)


def test_celebas_list_of_attributes():
    write("data/t.txt", "3\nBald Young \na.jpg -1  1\nb.jpg  1  1\nd.jpg -1 -1\n")
    assert labels_of(read(multi_label=True)) == {
        "a.jpg": "Young",
        "b.jpg": "Bald+Young",
        "d.jpg": "",
    }
