"""One HTML page that needs no other file, with its tables also as CSV."""

import re
from base64 import b64encode
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from reverie.errors import ReverieError
from reverie.figures import rendered
from reverie.storage import replacing, writing

OPENING = '<!doctype html>\n<html lang="en">\n<meta name="generator" content="Reverie">'
HEAD = """
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 62rem; margin: 2rem auto; }
body { padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.7rem; margin-bottom: .3rem; }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .6rem; border-bottom: 1px solid #ddd; }
figure { margin: 1rem 0 1.5rem; break-inside: avoid; }
figcaption { color: #555; font-size: .88rem; margin: .3rem 0; }
img { display: block; max-width: 100%; margin: auto; }
.wide { overflow-x: auto; }
table { border-collapse: collapse; border-block: 1.5px solid; font-size: .85rem; font-variant-numeric: tabular-nums; }
th, td { padding: .15rem .6rem; text-align: left; overflow-wrap: normal; vertical-align: top; }
th { border-bottom: 1px solid; vertical-align: bottom; }
.number { text-align: right; white-space: nowrap; }
a { color: #0072b2; }
@media print { a { display: none; } }
</style>
"""


def number(value: Any) -> str:
    if not isinstance(value, float):
        return "" if value is None else f"{value:,}" if type(value) is int else str(value)
    return (
        ""
        if value != value
        else (f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}").replace("-", "−", value < 0)
    )


def inert(cell: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    return (
        f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else cell
    )


def embedded(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{b64encode(content).decode()}"


def slug(name: str) -> str:
    return re.sub(r"\W+", "-", name).strip("-").lower()


class Page:
    """Every text that it is given is escaped."""

    def __init__(self, title: str) -> None:
        self._parts = [OPENING, HEAD, f"<title>{escape(title)}</title>", f"<h1>{escape(title)}</h1>"]
        self.tables: dict[str, pd.DataFrame] = {}

    def heading(self, text: str) -> None:
        self._parts.append(f"<h2>{escape(text)}</h2>")

    def text(self, text: str) -> None:
        self._parts.append(f"<p>{escape(text)}</p>")

    def figure(self, figure: Figure | bytes, caption: str) -> None:
        """Bytes are a PNG file."""
        source = (
            embedded(figure, "image/png")
            if isinstance(figure, bytes)
            else embedded(rendered(figure, "svg"), "image/svg+xml")
        )
        self._parts.append(
            f'<figure><img alt="{escape(caption)}" src="{source}"><figcaption>{escape(caption)}</figcaption></figure>'
        )

    def table(self, name: str, exact: pd.DataFrame, caption: str, shown: pd.DataFrame | None = None) -> None:
        """The page has `shown`, if that is given, and the CSV file `exact`."""
        self.tables[slug(name)], shown = exact, exact if shown is None else shown
        kinds = [' class="number"' if dtype.kind in "fiu" else "" for dtype in shown.dtypes]

        def row(tag: str, cells: Any) -> str:
            return "<tr>" + "".join(
                f"<{tag}{kind}>{escape(number(cell))}</{tag}>" for kind, cell in zip(kinds, cells, strict=True)
            )

        link = f'<a download="{slug(name)}.csv" href="{embedded(self._csv(exact), "text/csv")}">CSV</a>'
        rows = "\n".join(
            [row("th", shown.columns), *(row("td", cells) for cells in shown.astype(object).to_numpy().tolist())]
        )
        self._parts.append(
            f"<figure><figcaption>{escape(caption)} {link}</figcaption>"
            f'<div class="wide"><table>{rows}</table></div></figure>'
        )

    def write(self, path: Path) -> None:
        folder = tables_folder(path)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        for name, table in self.tables.items():
            with replacing(folder / f"{name}.csv") as file:
                file.write(self._csv(table))
        with replacing(path) as file:
            file.write("\n".join([*self._parts, "</html>\n"]).encode())

    @staticmethod
    def _csv(table: pd.DataFrame) -> bytes:
        return table.map(inert).rename(columns=inert).to_csv(index=False).encode()


def tables_folder(page: Path) -> Path:
    return page.with_name(f"{page.stem}-tables")


def require_replaceable(path: Path) -> None:
    """Only an earlier report is overwritten."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(OPENING)) == OPENING.encode():
                return
    if path.exists() or (path.name != "report.html" and tables_folder(path).exists()):
        raise ReverieError(f"{path}, or the folder for its tables, exists and is not a report. Choose another out.")
