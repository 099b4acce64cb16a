"""Tables with a row for each step: a DataFrame, Parquet, or delimited text as people and spreadsheets save it."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from reverie.data.config import DataConfig, Role
from reverie.data.dataset import join
from reverie.data.formats.arrays import nest_of
from reverie.data.labels import folded
from reverie.data.log import FLAGS, VECTORS, Log
from reverie.data.names import recognise, require_roles, unused_note
from reverie.errors import ReverieError
from reverie.limits import LARGEST_TEXT, LONGEST_LINE, MOST_COLUMNS, require_at_most, require_memory

CHUNK_ROWS = 100_000
"""Rows are converted in chunks, so that the whole table is never held in float64 or as text."""
HEADER_LINES = 100
SEPARATORS = (",", ";", "\t", "|", " ")
MISSING = ["", "nan", "NaN", "-nan", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL"]
"""Not None, which may name an action."""
TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def read_parquet(path: Path, config: DataConfig) -> Log:
    """Pictures that are stored as the bytes of their files, as LeRobot's may be, are left unread."""
    with pq.ParquetFile(path) as file:
        require_at_most(len(file.schema), MOST_COLUMNS, "columns", path)
        pictures = [field.name for field in file.schema_arrow if str(field.type).startswith("struct<bytes: binary")]
        names = [name for name in file.schema_arrow.names if name not in pictures]
        require_memory(file.metadata.num_rows * len(names), path)
        log = read_frames(
            (batch.to_pandas() for batch in file.iter_batches(CHUNK_ROWS, columns=names)), str(path), config
        )
    return log.noting(f"The pictures in {', '.join(pictures)} are not read.") if pictures else log


def first_lines(path: Path, config: DataConfig) -> list[str]:
    require_at_most(path.stat().st_size, LARGEST_TEXT, "bytes", path)
    with path.open(encoding=config.encoding, newline="") as file:
        lines = list(islice(iter(partial(file.readline, LONGEST_LINE + 1), ""), HEADER_LINES))
    require_at_most(max(map(len, lines), default=0), LONGEST_LINE, "characters in a line", path)
    return lines


def read_json_lines(path: Path, config: DataConfig) -> Log:
    first_lines(path, config)
    options = {"encoding": config.encoding, "dtype": False, "precise_float": True}
    with pd.read_json(path, lines=True, chunksize=CHUNK_ROWS, **options) as chunks:
        try:
            return read_frames(chunks, str(path), config)
        except (TypeError, AttributeError) as error:
            raise ReverieError(f"{path} has a line that is not a JSON object. Give one for each step.") from error


def read_text(path: Path, config: DataConfig) -> Log:
    lines = first_lines(path, config)
    for separator in SEPARATORS[:3]:
        require_at_most(min((line.count(separator) for line in lines[:2]), default=0), MOST_COLUMNS, "columns", path)
    line, separator, names = find_header(lines, config)
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ReverieError(f"{path} has two columns named '{repeated[0]}'. Rename one.")
    options: dict[str, Any] = {
        "skiprows": line,
        "skip_blank_lines": False,
        "skipinitialspace": True,
        "index_col": False,
    }
    missing = [text for text in MISSING if folded(text) not in map(folded, config.action_labels or ())]
    options |= {"encoding": config.encoding, "keep_default_na": False, "na_values": missing}
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)  # it would otherwise drop the cells past the header
        try:
            with pd.read_csv(path, sep=separator, chunksize=CHUNK_ROWS, low_memory=False, **options) as chunks:
                return read_frames(chunks, str(path), config, first_line=line + 2)
        except pd.errors.ParserWarning:
            raise ReverieError(
                f"{path}, line {line + 2}: there are more cells than the header names. Make the two agree."
            ) from None


def find_header(lines: list[str], config: DataConfig) -> tuple[int, str, list[str]]:
    """The number, separator and names of the line in which most roles are recognised."""

    def merit(candidate: tuple[int, str, list[str]]) -> tuple[bool, int, int, int]:
        number, separator, names = candidate
        roles = recognise(names, config.columns, rest_are_observations=False)
        found = sum(set(columns) <= set(names) for columns in roles.values())
        below = [len(next(csv.reader([line], delimiter=separator))) for line in lines[number + 1 : number + 6]]
        return len(names) > 1 and len(names) in below, found, -number, -SEPARATORS.index(separator)

    candidates = [
        (number, separator, [name.strip() for name in next(csv.reader([line], delimiter=separator))])
        for number, line in enumerate(lines)
        for separator in SEPARATORS
        if separator in line.strip() and re.search(r"[^\W\d_eE]", line) and line.count(separator) <= MOST_COLUMNS
    ]
    return max(candidates, key=merit, default=(0, ",", []))


def read_frames(frames: Iterable[pd.DataFrame], source: str, config: DataConfig, first_line: int | None = None) -> Log:
    """`first_line` is the line of a text file that the first row is on."""
    chunks = numbered(frames, first_line or 0)
    if (head := next(chunks, None)) is None:
        raise ReverieError(f"{source} holds no steps. Give a log with at least one.")
    names = list(head.columns)
    require_at_most(len(names), MOST_COLUMNS, "columns", source)
    roles = recognise(names, config.columns, rest_are_observations=True)
    if "observations" not in recognise(names, config.columns, rest_are_observations=False) and head.columns.is_unique:
        remarks = [name for name in roles.get("observations", ()) if is_remark(head[name])]
        roles = recognise([name for name in names if name not in remarks], config.columns, rest_are_observations=True)
    require_roles(roles, names, source)
    converter = Converter(source, "row" if first_line is None else "line", head, bool(config.action_labels))
    parts = [
        {role: converter.array(chunk, role, columns) for role, columns in roles.items()} | {"lines": chunk.index}
        for chunk in chain([head], chunks)
    ]
    arrays: Any = {role: join([part.pop(role) for part in parts]) for role in list(parts[0])}
    lines = np.asarray(arrays.pop("lines"), np.int32)
    return Log(source, arrays, roles, None if first_line is None else lines, notes=unused_note(roles, names))


def is_remark(column: pd.Series) -> bool:
    """Whether a column holds only words, or nothing."""
    cells = column.dropna()[:1000]
    return all(
        isinstance(cell, str) and cell.strip().lower() not in TRUTHS and not re.match(r"\W*\d", cell) for cell in cells
    )


def numbered(frames: Iterable[pd.DataFrame], first: int) -> Iterator[pd.DataFrame]:
    """The frames without their empty rows, indexed by position. A named index counts as columns."""
    for frame in frames:
        frame = frame.reset_index(drop=not set(frame.index.names) - {None, *frame.columns})
        frame = frame.rename(columns=lambda name: str(name).strip())
        frame.index += first
        first += len(frame)
        if len(frame := frame.dropna(how="all")):
            yield frame


class Converter:
    """Turns columns into arrays, and names the cell that cannot be turned."""

    def __init__(self, source: str, row_word: str, head: pd.DataFrame, has_labels: bool) -> None:
        self._source, self._row_word, self._head = source, row_word, head
        self._has_labels = has_labels
        self._decimal_comma = False

    def array(self, frame: pd.DataFrame, role: Role, names: list[str]) -> Any:
        column = frame[names[0]]
        if isinstance(column, pd.DataFrame):
            raise ReverieError(f"{self._source} has two columns named '{names[0]}'. Rename one.")
        if role in ("episode", "stream", "time"):
            has_commas = column.dtype.kind == "O" and column.astype(str).str.fullmatch(r"\d+,\d+").any()
            return self._numbers(column) if role == "time" and has_commas else column.to_numpy()
        if role == "actions" and all(map(self._is_words, names)):
            return frame[names].astype("string").to_numpy(object, na_value=None)
        columns = [self._numbers(frame[name]) for name in names]
        if isinstance(columns[0], dict):
            return columns[0]
        values = np.column_stack(columns) if role in VECTORS and len(names) > 1 else columns[0]
        with np.errstate(over="ignore"):  # what float32 cannot hold becomes infinite, and is refused as such
            narrow = values.dtype.kind == "f" or (values.dtype != bool and role in (*FLAGS, "rewards"))
            return values.astype(np.float32) if narrow else values

    def _is_words(self, name: str) -> bool:
        """Whether the first rows hold names, and not numbers with a slip or a unit."""
        cells = self._head[name].dropna()[:1000]
        if not (len(cells) and all(isinstance(cell, str) for cell in cells)):
            return False
        words = cells.str.strip().str.lower()
        return self._has_labels or not (words.isin([*TRUTHS, ""]).all() or words.str.match(r"\W*\d").any())

    def _numbers(self, column: pd.Series) -> Any:
        if column.dtype.kind in "biuf":
            return column.to_numpy(float, na_value=np.nan) if column.hasnans else column.to_numpy()
        first = next(iter(column.dropna()), None)
        if isinstance(first, np.ndarray | list | tuple | dict):
            return self._stacked(column, column)
        text = (
            column.astype("string")
            .str.strip()
            .str.lower()
            .str.replace("−", "-")
            .replace({"": None, "none": None, **TRUTHS})
        )
        if isinstance(first, str) and first.lstrip().startswith("["):
            return self._stacked(column, text.str.findall(r"[^\s,;\[\]]+"), np.float32)
        commas = text.str.fullmatch(r"[-+]?\d*,\d+(e[-+]?\d+)?", na=False)
        could_group = text.str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", na=False)
        self._decimal_comma |= bool((commas & ~could_group).any())
        if commas.any() and not self._decimal_comma:
            self._refuse(column, commas, "Its comma could mark decimals or thousands: write plain numbers")
        numbers = pd.to_numeric(text.where(~commas, text.str.replace(",", ".")), errors="coerce")
        if (unread := numbers.isna() & text.notna()).any():
            self._refuse(column, unread, "It must be a plain number, with no unit or thousands separator")
        return self._numbers(numbers)

    def _stacked(self, column: pd.Series, cells: pd.Series, dtype: Any = None) -> Any:
        """Cells that each hold a vector, or a dictionary of them."""
        sizes = cells.map(lambda cell: len(cell) if hasattr(cell, "__len__") else -1)
        if (uneven := sizes != sizes.max()).any():
            self._refuse(column, uneven, f"Other rows have {sizes.max()} entries")
        if isinstance(cells.iloc[0], dict):
            return nest_of(cells.tolist())
        try:
            return np.array(cells.tolist(), dtype)
        except ValueError as error:
            raise ReverieError(f"{self._source}: '{column.name}' must hold vectors of numbers ({error}).") from error

    def _refuse(self, column: pd.Series, faulty: pd.Series, remedy: str) -> NoReturn:
        row = faulty.idxmax()
        cell = "empty" if np.all(pd.isna(column[row])) else f"'{str(column[row])[:40]}'"
        raise ReverieError(f"{self._source}, {self._row_word} {row}: '{column.name}' is {cell}. {remedy}.")
