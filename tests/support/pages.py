"""Reading the report's page."""

from html.parser import HTMLParser
from pathlib import Path


class Page(HTMLParser):
    """`tables` holds each table's rows, and each row the texts of its cells."""

    def __init__(self, file="report.html"):
        super().__init__()
        self.texts, self.addresses, self.tables = [], [], []
        self._in_table = False
        self.feed(Path(file).read_text())

    def handle_data(self, data):
        self.texts.append(data.strip())
        if self._in_table and self.tables[-1] and self.tables[-1][-1]:
            self.tables[-1][-1][-1] += data.strip("\n")

    def handle_starttag(self, tag, attributes):
        self.addresses += [value for name, value in attributes if name in ("src", "href")]
        if tag == "table":
            self._in_table = True
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self.tables[-1][-1].append("")

    def handle_endtag(self, tag):
        if tag == "table":
            self._in_table = False

    def rows(self, table):
        """Return a table's rows as dicts by its headings."""
        head, *rows = self.tables[table]
        return [dict(zip(head, row, strict=True)) for row in rows]
