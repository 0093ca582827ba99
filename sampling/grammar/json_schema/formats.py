"""Regexes for the enforced string formats. Each may match only a subset of its standard."""

_YEAR = r"[1-9]\d{3}"
_LEAP_YEAR = r"([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_MONTH_AND_DAY = (
    r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
)
_DATE = rf"({_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,6}})?(Z|[+-]{_CLOCK})"
_COUNT = r"\d{1,5}"
_DURATION_TIME = rf"T({_COUNT}H({_COUNT}M({_COUNT}S)?)?|{_COUNT}M({_COUNT}S)?|{_COUNT}S)"
_DURATION_DATE = rf"({_COUNT}Y({_COUNT}M({_COUNT}D)?)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_LABEL = r"[a-zA-Z\d]+(-+[a-zA-Z\d]+)*"
_DOMAIN = rf"({_LABEL}\.)+[a-zA-Z]{{2,}}"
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


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DURATION_DATE}({_DURATION_TIME})?|{_DURATION_TIME}|{_COUNT}W)",
    "email": rf"[\w'+-]+(\.[\w'+-]+)*@{_DOMAIN}",
    "hostname": rf"{_NAMES}(\.{_NAMES})*",
    "ipv4": _IPV4,
    "ipv6": f"{_GROUP}(:{_GROUP}){{7}}|{_groups(4)}::{_groups(3)}",
    "uri": f"https?://{_HOST}{_PORT}((?=[/?#]){_PATH})?",  # valid as Pydantic's HttpUrl
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version)) for version in range(1, 9)},
}
# These override FORMATS when the schema also has a `pattern`, which may ask for another scheme.
FORMATS_WITH_PATTERN = {"uri": rf"[a-z][a-z0-9+.-]*:{_PATH}"}
