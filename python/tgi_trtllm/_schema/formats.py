"""The values of `format` that are enforced, as patterns. Any other is an annotation."""

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?([zZ]|[+-]{_CLOCK})"
_SPAN = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_POINTER = "(/([^~/]|~[01])*)*"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


def _uri_chars(more: str) -> str:
    return f"([a-zA-Z0-9._~!$&'()*+,;={more}-]|%{_HEX}{_HEX})"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_SHORTENED = "|".join(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))
_IPV6 = f"({_GROUP}(:{_GROUP}){{7}}|{_SHORTENED}|::([fF]{{4}}:)?{_IPV4})"
_PATH = f"{_uri_chars(':@/')}*"
_AUTHORITY = rf"//({_uri_chars(':')}*@)?{_uri_chars('')}*(:\d+)?(/{_PATH})?"
_ROOTED = f"/({_uri_chars(':@')}{_PATH})?"
_QUERY = rf"(\?{_uri_chars(':@/?')}*)?(#{_uri_chars(':@/?')}*)?"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:({_AUTHORITY}|{_ROOTED}|{_uri_chars(':@')}{_PATH})?{_QUERY}"
_RELATIVE = f"({_AUTHORITY}|{_ROOTED}|{_uri_chars('@')}+(/{_PATH})?)?{_QUERY}"
_VARIABLE = r"\w+(\.\w+)*(:[1-9]\d{0,3}|\*)?"
_EXPRESSION = rf"\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}}"

_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_SPAN})?|{_SPAN}|\d+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uri-reference": f"{_URI}|{_RELATIVE}",
    "uri-template": rf"([a-zA-Z0-9._~!$&()*+,;=:@/?#\[\]-]|%{_HEX}{_HEX}|{_EXPRESSION})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    "uuid": _uuid(_HEX, _HEX),
    # As pydantic names them.
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
}
FORMATS = {name: f"^({pattern})$" for name, pattern in _FORMATS.items()}
