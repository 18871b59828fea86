"""Escape text for a spreadsheet, and tell a spreadsheet's alterations from a user's edits."""

import math
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from datetime import date, timedelta

_FORMULA_PREFIXES = ("=", "+", "-", "@")
_SIGNED_NUMBER_PATTERN = re.compile(r"[+-]\d+([.,]\d+)?")
_NUMBER_PATTERN = re.compile(r"([$€£]?)\s?([+-]?[\d.,]+(?:e[+-]?\d+)?)\s?([%€]?)", re.IGNORECASE)
_SCIENTIFIC_PATTERN = re.compile(r"-?\d(?:[.,](\d+))?E[+-]\d+")
_SPREADSHEET_PRECISION = 1e-14  # 15 significant digits
_ERROR_VALUE_PATTERN = re.compile(r"#[A-ZÜ/0]{3,}[!?]|#N/A|#NV|Err:\d{3}|#{3,}")
_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june", "july", "august", "september"),
    *("october", "november", "december"),
)
_DATE_TOKEN_PATTERN = re.compile(r"\d{1,4}|[^\d\s/.,:-]+")
_SERIAL_DATE_EPOCH = date(1899, 12, 30)
_TIME_WORDS = ("am", "pm", "t")


def escape_formula(text: str) -> str:
    """Return `text`, with a leading apostrophe if a spreadsheet would evaluate it."""
    return f"'{text}" if _is_formula(text) else text


def unescape_formula(cell: str) -> str:
    """Invert `escape_formula`."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell


def remove_legacy_escape(cell: str) -> str:
    """Remove the `./` that 0.3.0 wrote before any cell that began like a formula."""
    return cell[2:] if cell.startswith("./") and cell[2:].startswith(_FORMULA_PREFIXES) else cell


def repair_mojibake(cell: str) -> str:
    """Return `José` for `JosÃ©`: UTF-8 that was decoded with a single-byte code page."""
    if cell.isascii():
        return cell
    import ftfy

    return ftfy.fix_encoding(cell, decode_inconsistent_utf8=False, fix_c1_controls=False)


def is_error_value(cell: str) -> bool:
    """Return whether `cell` is the result of a failed formula, such as `#NAME?`."""
    return bool(_ERROR_VALUE_PATTERN.fullmatch(cell))


def is_same_text(cell: str, text: str) -> bool:
    """Return whether `cell` is `text`, apart from escaping, line endings and Unicode form."""
    return cell == text or _normalize_text(unescape_formula(cell)) == _normalize_text(text)


def is_altered_text(cell: str, text: str, is_unicode: bool) -> bool:
    """Return whether a spreadsheet may save `text` as `cell` without any edit.

    Args:
        cell: The saved cell.
        text: The text that was handed out.
        is_unicode: Whether the file was saved in a Unicode encoding.
    """
    return (
        is_error_value(cell)
        or is_same_text(repair_mojibake(cell), text)
        or _is_lossy_encoding(cell, text, is_unicode)
        or _is_reformatted_number(cell.strip(), text.strip())
        or _is_reformatted_date(cell, text)
        or _is_date_serial(cell, text)
        or (cell in ("TRUE", "FALSE") and cell == text.upper())
    )


def _is_formula(text: str) -> bool:
    return text.lstrip().startswith(_FORMULA_PREFIXES) and not _SIGNED_NUMBER_PATTERN.fullmatch(
        text
    )


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text))


def _is_lossy_encoding(cell: str, text: str, is_unicode: bool) -> bool:
    """Recognise `??` for `李明`, and Windows' best-fit `Lukasz` for `Łukasz`."""
    if text.isascii():
        return False
    patterns = []
    for character in _normalize_text(text):
        alternatives = [re.escape(character)]
        if not character.isascii():
            # Excel replaces each UTF-16 code unit.
            alternatives.append(r"\?\??" if ord(character) > 0xFFFF else r"[?\ufffd]")
        is_latin = unicodedata.name(character, "").startswith("LATIN")
        if is_latin and not is_unicode and not character.encode("cp1252", "ignore"):
            alternatives.append("[A-Za-z]")
        patterns.append(f"(?:{'|'.join(alternatives)})")
    return bool(re.fullmatch("".join(patterns), _normalize_text(unescape_formula(cell))))


def _is_reformatted_number(cell: str, text: str) -> bool:
    """Recognise `7` for `007`, `0,5` for `0.50`, and `1.23E+17` for a long number."""
    if re.match(r"\+|0\d", cell):  # only a user writes these
        return False
    tolerance = _SPREADSHEET_PRECISION if len(text) > 15 else 0
    if scientific_match := _SCIENTIFIC_PATTERN.fullmatch(cell):
        tolerance = 0.5 * 10 ** -len(scientific_match[1] or "")
    return any(
        cell_unit == text_unit and math.isclose(cell_value, text_value, rel_tol=tolerance)
        for cell_unit, cell_value in _parse_number(cell)
        for text_unit, text_value in _parse_number(text)
    )


def _parse_number(text: str) -> list[tuple[str, float]]:
    """Return the unit and the value that `text` has with a decimal point or a decimal comma."""
    match = _NUMBER_PATTERN.fullmatch(re.sub(r"^\((.+)\)$", r"-\1", text))
    if not match:
        return []
    readings = []
    for thousands_separator in ",.":
        digits = re.sub(rf"[{thousands_separator}](?=\d{{3}}\b)", "", match[2])
        with suppress(ValueError):
            readings.append((match[1] + match[3], float(digits.replace(",", "."))))
    return readings


def _is_reformatted_date(cell: str, text: str) -> bool:
    """Recognise `1/2/2020` for `2020-01-02`, `05-Mar` for `March 5`, `9:30:00` for `9:30`."""
    cell_fields = _parse_date_fields(cell)
    text_fields = _parse_date_fields(text)
    if len(text_fields) < 2 or not cell_fields:
        return False
    if re.sub(r"\d+", "0", cell) == re.sub(r"\d+", "0", text):
        return cell_fields == text_fields and not _has_other_century(cell, text)
    # A spreadsheet supplies the seconds, and the day or the year of an incomplete date.
    default_fields = {0, 1, date.today().year % 100} if len(text_fields) == 2 else {0}
    added_fields = Counter(cell_fields) - Counter(text_fields)
    return (
        Counter(text_fields) <= Counter(cell_fields)
        and added_fields.keys() <= default_fields
        and not _has_other_century(cell, text)
    )


def _is_date_serial(cell: str, text: str) -> bool:
    """Recognise `43832` for `2020-01-02`: a date whose cell has lost its format."""
    if not re.fullmatch(r"\d{5}", cell):
        return False
    serial_date = _SERIAL_DATE_EPOCH + timedelta(days=int(cell))
    return _is_reformatted_date(serial_date.isoformat(), text)


def _has_other_century(cell: str, text: str) -> bool:
    cell_years, text_years = (re.findall(r"\d{4}", value) for value in (cell, text))
    return bool(cell_years and text_years) and cell_years != text_years


def _parse_date_fields(text: str) -> list[int]:
    """Return a date's or time's numbers, with two-digit years; or none for any other text."""
    fields = []
    hour_offset = 12 if text.lower().endswith("pm") else 0
    for token in _DATE_TOKEN_PATTERN.finditer(text.lower()):
        word = token[0]
        months = [number for number, name in enumerate(_MONTH_NAMES, 1) if name.startswith(word)]
        if word.isdecimal():
            is_hour = token.end() == text.find(":")
            fields.append(int(word) % 12 + hour_offset if is_hour and hour_offset else int(word))
        elif months and len(word) >= 3:
            fields += months
        elif word not in _TIME_WORDS:
            return []
    return [field % 100 for field in fields] if re.search(r"\d", text) else []
