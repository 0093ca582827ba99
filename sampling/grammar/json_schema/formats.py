"""The enforced string formats. Each may match only a subset of its standard."""

import zoneinfo
from collections.abc import Callable
from functools import cache

from ..regex import patterns as p
from ..regex.parser import fullmatch_pattern

_YEAR = r"[1-9]\d{3}"
_LEAP_YEAR = r"([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_MONTH_AND_DAY = (
    r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
)
_DATE = rf"({_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_LOCAL_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,6}})?"
_TIME = rf"{_LOCAL_TIME}(Z|[+-]{_CLOCK})"
_COUNT = r"\d{1,5}"
_DURATION_TIME = rf"T({_COUNT}H({_COUNT}M({_COUNT}S)?)?|{_COUNT}M({_COUNT}S)?|{_COUNT}S)"
_DURATION_DATE = rf"({_COUNT}Y({_COUNT}M({_COUNT}D)?)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_LABEL = r"[a-zA-Z\d]+(-[a-zA-Z\d]+)*"
_DOMAIN = rf"({_LABEL}\.)+[a-zA-Z]{{2,}}"
_EMAIL = rf"([\w'+-]+\.)*[\w'+-]*[\w+-]@{_DOMAIN}"
# URL parsers decode a label that starts with xn-- as Punycode, so a name has no double hyphen. They
# read a last label that starts with a digit as a number, so a name must follow such a label. That
# label is kept short, so that a URL is always a few characters from a valid end.
_NAME = r"[a-zA-Z](-?[a-zA-Z\d])*"
_NAMES = rf"(\d[a-zA-Z\d-]{{0,15}}\.)?{_NAME}"
_HOST = rf"({_NAMES}(\.{_NAMES})*|{_IPV4})"
_PORT = r"(:([1-9]\d{0,3}|[1-5]\d{4}))?"
_PATH_LETTER = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{_HEX})"
_PATH = rf"{_PATH_LETTER}*(#{_PATH_LETTER}*)?"


def _uuid(version: str, variant: str = "[89abAB]") -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?"


def _base64(extra: str) -> str:
    digit = f"[A-Za-z0-9{extra}]"
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


def _one_of(numbers: range, spelling: str = "d") -> str:
    return f"({'|'.join(format(number, spelling) for number in numbers)})"


def _ipv4_networks() -> list[str]:
    """A network's address has no bits set past its prefix."""
    found = [rf"{_IPV4}(/32)?"]
    for length in range(32):
        whole, bits = divmod(length, 8)
        octets = [*[_OCTET] * whole, _one_of(range(0, 256, 256 >> bits)), *"000"]
        found.append(r"\.".join(octets[:4]) + f"/{length}")
    return found


def _ipv6_networks() -> list[str]:
    """These end in `::`, or else are single hosts."""
    found = [f"({_IPV6})(/128)?", f"::/{_one_of(range(129))}"]
    for whole in range(7):
        start = f"({_GROUP}:){{{whole}}}"
        found.append(f"{start}{_GROUP}::/{_one_of(range(16 * whole + 16, 129))}")
        for bits in range(1, 16):
            last = _one_of(range(0, 16, 16 >> bits % 4), "x") + "0" * (3 - bits // 4)
            found.append(f"{start}{_HEX}{{{bits // 4}}}{last}::/{16 * whole + bits}")
    return found


_IPV6 = f"{_GROUP}(:{_GROUP}){{7}}|{_groups(4)}::{_groups(3)}"
_IPV4_INTERFACE = f"{_IPV4}(/{_one_of(range(33))})?"
_IPV6_INTERFACE = f"({_IPV6})(/{_one_of(range(129))})?"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "time-local": _LOCAL_TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "date-time-local": f"{_DATE}T{_LOCAL_TIME}",
    "date-time-utc": f"{_DATE}T{_LOCAL_TIME}Z",
    "duration": f"P({_DURATION_DATE}({_DURATION_TIME})?|{_DURATION_TIME}|{_COUNT}W)",
    "email": _EMAIL,
    "name-email": rf"{_EMAIL}|[\w'-]+( [\w'-]+)* <{_EMAIL}>",
    "hostname": rf"{_NAMES}(\.{_NAMES})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "uri": f"https?://{_HOST}{_PORT}((?=[/?#]){_PATH})?",  # valid as Pydantic's HttpUrl
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version)) for version in range(1, 9)},
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "fraction": r"-?\d+(/[1-9]\d*|\.\d+)?",
}
# These formats are each the union of a long list of regexes, which is made only when it is needed.
_LISTED: dict[str, Callable[[], list[str]]] = {
    "ipv4network": _ipv4_networks,
    "ipv6network": _ipv6_networks,
    "ipvanynetwork": lambda: _ipv4_networks() + _ipv6_networks(),
    "zoneinfo": lambda: [
        name.replace("+", r"\+")
        for name in zoneinfo.available_timezones() - {"localtime", "Factory"} | {"UTC"}
    ],
}
# These apply when the schema also has a `pattern`, which may ask for another scheme or no padding.
_WITH_PATTERN = {"uri": rf"[a-z][a-z0-9+.-]*:{_PATH}", "base64": ".*", "base64url": ".*"}
# Zod counts the length of each label and of the whole, which takes too many states past this.
_WITH_PATTERN["hostname"] = r"[\w.-]{1,63}"
# Zod 3's schemas name draft 7. By default its types take no offset, and its times no zone at all.
DRAFT_7_FORMATS = {"date-time": "date-time-utc", "time": "time-local"}


@cache
def format_pattern(name: str, *, has_pattern: bool) -> p.Pattern:
    """An unknown format is only an annotation, as the standard says."""
    if name in _LISTED:
        return p.union(*map(fullmatch_pattern, _LISTED[name]()))
    regex = (_FORMATS | _WITH_PATTERN if has_pattern else _FORMATS).get(name)
    return p.ANYTHING if regex is None else fullmatch_pattern(regex)
