"""Streaming readers for local text files and tables.

`datasets` stores the rows. Its own CSV and JSON loaders are not used, because their errors have no line numbers and
they fill missing fields with nulls.
"""

import csv
import gzip
import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from ...configs.errors import RecipeError, format_suggestion

TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
CHUNK_LENGTH = 100_000
"""The minimum number of characters in a chunk of a long document. The maximum is twice as many."""
MAX_HEADER_LINE = 20

Row = dict[str, Any]
Columns = dict[str, str]
"""Maps a role, such as `text` or `label`, to the name of its column."""
CHAT_LAYOUTS: tuple[Columns, ...] = (
    {"messages": "messages"},
    {"messages": "conversations"},
    {"messages": "conversation"},
    {"prompt": "prompt", "completion": "completion"},
)
"""The columns of chat data, in order of preference."""
OPTIONAL_CHAT_COLUMNS = ("system", "tools", "chat_template_kwargs")

_SURROGATE = re.compile("[\ud800-\udfff]")
_SUMMARY_TEXT = re.compile(r"|-|((grand |sub)?totals?|sum):?", re.IGNORECASE)
_CHUNK_BOUNDARIES = (re.compile(r"(?<=\n)\S"), re.compile(r"(?<=\S)\s"))  # in order of preference


class MissingColumnError(RecipeError):
    """A table lacks a column other than the label."""


class MissingLabelError(RecipeError):
    """A row has no label."""


def get_suffix(path: Path) -> str:
    """Returns the lowercase suffix of `path`, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_lines(path: Path, max_length: int = -1) -> Iterator[str]:
    """Yields the lines of a UTF-8 file. A line longer than `max_length` is yielded in several parts."""
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    with open_file(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        line_number = 1
        while line := file.readline(max_length):
            if not line.isascii() and _SURROGATE.search(line):
                raise RecipeError(f"{path}, line {line_number}: not UTF-8 text. Save the file as UTF-8.")
            if "\0" in line:
                raise RecipeError(f"{path}, line {line_number}: has a NUL character, as UTF-16 and binary files do")
            yield line
            line_number += line.endswith("\n")


def split_document(parts: Iterable[str]) -> Iterator[Row]:
    """Splits a document into chunks that a tokenizer can process in bounded memory.

    Args:
        parts: Consecutive substrings of the document, each at most `CHUNK_LENGTH` long.

    Yields:
        Rows with the keys `text` and `is_last_chunk`.
    """
    buffer = ""
    for part in parts:
        buffer += part
        while len(buffer) > 2 * CHUNK_LENGTH and not part.isspace():  # trailing whitespace stays in the last chunk
            matches = (pattern.search(buffer, CHUNK_LENGTH + 1, 2 * CHUNK_LENGTH) for pattern in _CHUNK_BOUNDARIES)
            end = next((match.start() for match in matches if match), 2 * CHUNK_LENGTH)
            yield {"text": buffer[:end], "is_last_chunk": False}
            buffer = buffer[end:]
    yield {"text": buffer, "is_last_chunk": True}


def read_rows(path: Path, columns: Columns, delimiter: str | None) -> Iterator[Row]:
    """Reads a text file as chunks of one document, or a table as one document per non-empty row.

    Args:
        path: A file with a suffix in `TEXT_SUFFIXES` or `TABLE_SUFFIXES`.
        columns: The columns to read from a table.
        delimiter: The field delimiter, or None to take it from the header.

    Yields:
        Rows with a string for each role in `columns`, and `is_last_chunk`. For chat data, see `encode_chat_row`.

    Raises:
        RecipeError: If the file is malformed. The message names the file and the line.
    """
    suffix = get_suffix(path)
    if suffix in TEXT_SUFFIXES:
        if "text" not in columns:
            raise MissingColumnError(f"{path}: a text file has no conversations")
        for row in split_document(read_lines(path, CHUNK_LENGTH)):
            yield row | {"text": row["text"].rstrip()} if row["is_last_chunk"] else row
        return
    rows = _read_csv(path, columns, delimiter) if suffix in (".csv", ".tsv") else _read_json(path, columns)
    if suffix in (".csv", ".tsv") and {"text", "label"} <= columns.keys():
        rows = _reject_summary_rows(rows)
    for location, row in rows:
        if columns in CHAT_LAYOUTS:
            yield encode_chat_row(row, location)
        else:
            yield {role: normalize_cell(role, value, location) for role, value in row.items()} | {"is_last_chunk": True}


def _reject_summary_rows(rows: Iterable[tuple[str, Row]]) -> Iterator[tuple[str, Row]]:
    """Yields `rows`, and then raises if a spreadsheet's row of units or totals would become a class of its own."""
    label_counts: Counter[str] = Counter()
    edge_rows: list[tuple[str, Row]] = []
    for location, row in rows:
        label_counts[row["label"].strip()] += 1
        edge_rows[1:] = [(location, row)]
        yield location, row
    for location, row in edge_rows if label_counts.total() > 2 * len(label_counts) else ():
        if label_counts[row["label"].strip()] == 1 and _SUMMARY_TEXT.fullmatch(row["text"].strip()):
            raise RecipeError(
                f"{location}: looks like a row of units or totals, as no other row has its label {row['label']!r} "
                f"and its text is {row['text']!r}. Delete the row."
            )


def encode_chat_row(row: Row, location: str) -> Row:
    """Returns `record`, which is `row` as JSON text because its structure varies, and `location`."""
    return {
        "record": normalize_cell("row", json.dumps(row, ensure_ascii=False, default=str), location),
        "location": location,
    }


def find_columns(names: Collection[str], columns: Columns, location: str) -> Columns:
    """Maps each role in `columns`, and each optional role of chat data that is present, to its element of `names`."""
    if columns in CHAT_LAYOUTS:
        columns = columns | {name: name for name in OPTIONAL_CHAT_COLUMNS if _match_columns(names, name)}
    return {role: find_column(names, role, name, location) for role, name in columns.items()}


def _match_columns(names: Collection[str], expected: str) -> list[str]:
    exact_matches = [name for name in names if name == expected]
    return exact_matches or [name for name in names if name.strip().casefold() == expected.strip().casefold()]


def find_column(names: Collection[str], role: str, expected: str, location: str) -> str:
    """Returns the element of `names` that equals `expected`, ignoring letter case and surrounding spaces.

    Raises:
        RecipeError: If the number of matches is not 1. The message starts with `location`.
    """
    matches = _match_columns(names, expected)
    if len(matches) > 1:
        raise RecipeError(f"{location}: {len(matches)} columns are called {expected!r}")
    if not matches:
        advice = format_suggestion(expected, names)
        if any(role in layout for layout in CHAT_LAYOUTS):
            advice = "Every row of chat data needs messages, conversations, or prompt and completion."
        else:
            advice = f"Set data.{role}_column. {advice}"
        if len(names) == 1 and (separator := re.search("[;\t|,]", next(iter(names)))):
            advice = f"If {separator[0]!r} separates the fields, set data.delimiter."
        error_type = MissingLabelError if role == "label" else MissingColumnError
        raise error_type(f"{location}: no column {expected!r} among {list(names)!r:.300}. {advice}")
    return matches[0]


def normalize_cell(role: str, value: Any, location: str) -> str:
    """Converts a cell to a string. A label is stripped, and an integral one loses its decimals: `1.0` is `1`.

    Raises:
        RecipeError: If `value` is not a scalar, or is an empty label. The message starts with `location`.
    """
    if isinstance(value, dict | list):
        raise RecipeError(f"{location}: the {role} should be one value, not {value!r:.80}")
    text = "" if value is None or value != value else str(value)
    if not text.isascii() and _SURROGATE.search(text):
        raise RecipeError(f"{location}: the {role} contains an unpaired surrogate")
    if role != "label":
        return text
    if not text.strip():
        raise MissingLabelError(f"{location}: the label is empty")
    return re.sub(r"^(-?\d+)\.0*$", r"\1", text.strip())


def _find_header(path: Path, columns: Columns, delimiter: str | None) -> tuple[int, dict[str, Any]]:
    """Returns the header's line index and the `csv.reader` options. Titles and Excel's `sep=` line may precede it."""
    default_delimiters = "\t" if get_suffix(path) == ".tsv" else ",;\t"
    non_blank_lines = ((index, line) for index, line in enumerate(read_lines(path)) if line.strip())
    candidates: list[tuple[int, dict[str, Any], int]] = []
    for index, line in itertools.islice(non_blank_lines, MAX_HEADER_LINE):
        if not candidates and (match := re.fullmatch(r'"?sep=(.)"?[,;\t ]*\n?', line, re.IGNORECASE)):
            delimiter = delimiter or match[1]
            continue
        separator = delimiter or max(default_delimiters, key=line.count)
        options = {"delimiter": separator, "skipinitialspace": f"{separator} " in line}
        fields = [field for field in next(csv.reader([line], **options)) if field.strip()]
        # One matching cell may be data that equals the column's name, unless every previous row is shorter.
        is_unambiguous = len(columns) > 1 or all(field_count < len(fields) for *_, field_count in candidates)
        if is_unambiguous and all(_match_columns(fields, name) for name in columns.values()):
            return index, options
        candidates.append((index, options, len(fields)))
    # No row has the columns. The error is reported for the first row that is not a title.
    return min(candidates, key=lambda candidate: -min(candidate[2], 2), default=(0, {}))[:2]


def _has_literal_quotes(path: Path, header_index: int, options: dict[str, Any]) -> bool:
    """Whether a tab-separated file has one row per line and no quoting, rather than the quoting of CSV."""

    def count_rows(quoting: Any) -> tuple[int, int]:
        lines = itertools.islice(read_lines(path), header_index, None)
        rows = csv.reader(lines, strict=True, quoting=quoting, **options)
        row_lengths = Counter(len(fields) for fields in rows if any(fields))
        return row_lengths.total() - next(iter(row_lengths.values()), 0), -row_lengths.total()

    if next(itertools.islice(read_lines(path), header_index, None)).startswith('"'):  # the header is quoted
        return False
    try:  # Prefer the parse with fewer rows that differ from the header in length, then the one with more rows.
        return count_rows(csv.QUOTE_NONE) < count_rows(csv.QUOTE_MINIMAL)
    except csv.Error:
        return True


def _read_csv(path: Path, columns: Columns, delimiter: str | None) -> Iterator[tuple[str, Row]]:
    csv.field_size_limit(2**31 - 1)  # a field may be a whole document
    header_index, options = _find_header(path, columns, delimiter)
    if options.get("delimiter") == "\t" and _has_literal_quotes(path, header_index, options):
        options["quoting"] = csv.QUOTE_NONE
    reader = csv.reader(itertools.islice(read_lines(path), header_index, None), strict=True, **options)
    header: list[str] = []
    indices: dict[str, int] = {}
    while True:
        location = f"{path}, line {header_index + reader.line_num + 1}"
        try:
            fields = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise RecipeError(f"{location}: {error}. Quote a field that contains quotes, and double them.") from None
        if fields == header or not any(field.strip() for field in fields):
            continue  # concatenated files repeat the header
        if not header:
            header = fields
            indices = {role: header.index(name) for role, name in find_columns(header, columns, location).items()}
        elif any(fields[len(header) :]) or len(fields) <= max(indices.values()):
            raise RecipeError(f"{location}: {len(fields)} fields, but the header has {len(header)}")
        else:
            yield location, {role: fields[index] for role, index in indices.items()}


def _read_json(path: Path, columns: Columns) -> Iterator[tuple[str, Row]]:
    for location, record in _read_json_records(path):
        if not isinstance(record, dict):
            raise RecipeError(f"{location}: should be an object, not {record!r:.80}")
        if record:
            yield location, {role: record[name] for role, name in find_columns(record, columns, location).items()}


def _read_json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Reads JSON Lines, or one JSON array."""
    if next((line.lstrip() for line in read_lines(path) if line.strip()), "").startswith("["):
        for record_number, record in enumerate(_parse_json("".join(read_lines(path)), path, 1), 1):
            yield f"{path}, record {record_number}", record
    else:
        for line_number, line in enumerate(read_lines(path), 1):
            if line.strip():
                yield f"{path}, line {line_number}", _parse_json(line.rstrip(), path, line_number)


def _parse_json(text: str, path: Path, first_line_number: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        location = f"{path}, line {first_line_number + error.lineno - 1}, column {error.colno}"
        raise RecipeError(f"{location}: not JSON ({error.msg})") from None
    except RecursionError:
        raise RecipeError(f"{path}, line {first_line_number}: nested too deeply") from None
