"""A spreadsheet's numbers and dates as its cells show them, in English."""

import datetime
import decimal
import re
from typing import Any

_LITERAL = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].')
_DIGITS = re.compile(r"([#0][#0,]*)(?:\.(0*)(#*))?")
_DATE_CODE = re.compile(_LITERAL.pattern + r"|(AM/PM|y+|m+|d+|h+|s+)", re.IGNORECASE)
# These formats depend on the viewer's locale, so they are written as ISO 8601.
_REGIONAL = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_MONTH_AND_DAY_NAMES = {"mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}


def shown(value: Any, number_format: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, number_format)
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        clock = f"{minutes // 60}:{minutes % 60:02}"
        return f"{clock}:{seconds:02}" if "s" in number_format.lower() else clock
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value)
    if isinstance(value, datetime.datetime):
        return _date(value, _REGIONAL.get(number_format, number_format).split(";")[0])
    return "" if value is None else str(value)


def _number(value: float, number_format: str) -> str:
    general = f"{value:.15g}"  # All the digits that Excel keeps.
    sections = number_format.split(";")
    has_own_sign = value < 0 and len(sections) > 1
    section = sections[has_own_sign]
    codes = _LITERAL.sub(lambda literal: " " * len(literal[0]), section)
    found = list(_DIGITS.finditer(codes))
    if len(found) != 1 or "?" in codes:  # General, a fraction or scientific notation.
        return general
    digits = found[0]
    whole, fixed, optional = digits.groups("")
    number = abs(decimal.Decimal(general)) * (100 if "%" in codes else 1)
    grouping = "," if "," in whole.rstrip(",") else ""
    with decimal.localcontext() as context:
        context.rounding = decimal.ROUND_HALF_UP
        text = f"{number:{grouping}.{len(fixed + optional)}f}"
    integer, _, fraction = text.partition(".")
    fraction = fraction.rstrip("0").ljust(len(fixed), "0")
    text = integer.zfill(whole.count("0")) + ("." + fraction if fraction else "")
    around = section[: digits.start()], section[digits.end() :]
    before, after = (_LITERAL.sub(_literal, part) for part in around)
    sign = "-" if value < 0 and not has_own_sign else ""
    return (sign + before + text + after).strip()


def _literal(match: re.Match[str]) -> str:
    return match[1] or match[2] or match[3] or ""


def _date(value: datetime.datetime, number_format: str) -> str:
    hour = (value.hour % 12 or 12) if "am/pm" in number_format.lower() else value.hour

    def write(match: re.Match[str]) -> str:
        if not (code := (match[4] or "").lower()):
            return _literal(match)
        if code in _MONTH_AND_DAY_NAMES:
            return value.strftime(_MONTH_AND_DAY_NAMES[code])
        if code[0] == "y":
            return str(value.year)[-2:] if len(code) <= 2 else str(value.year)
        before, after = number_format[: match.start()].lower(), number_format[match.end() :].lower()
        is_minute = re.search(r"h\W*$", before) or re.match(r"\W*s", after)
        month_or_minute = value.minute if is_minute else value.month
        fields = {"m": month_or_minute, "d": value.day, "h": hour, "s": value.second}
        return str(fields[code[0]]).zfill(min(len(code), 2))

    return _DATE_CODE.sub(write, number_format)
