"""Removes passwords from addresses, and from messages that quote addresses."""

import re

# One slash is enough, since Path folds the two of an address into one.
_ADDRESS = re.compile(r"([A-Za-z][A-Za-z\d+.-]+):/+(.*)", re.DOTALL)
_PARAMETER = re.compile(r"\w=[^&]*")
_SECRET_IN_PATH = re.compile(r"(pass\w*|pwd|psw|pw|token|key|secret|auth\w*|sig\w*)=.*", re.IGNORECASE | re.DOTALL)
_ADDRESS_WITH_SECRET = re.compile(r"[A-Za-z][A-Za-z\d+.-]+:/(?=\S*[@=?])\S+")


def redact_address(text: str) -> str:
    """Return the scheme, host, port and path, without a password in the user info, the query or the path."""
    from yarl import URL  # on first use, since every command imports this module at start-up

    if not (address := _ADDRESS.match(text)):
        return "an address"
    scheme, rest = address.groups()
    # An unescaped / ? or # in a password ends the authority early, so that a parser takes the user for the host.
    if "@" in (masked := _PARAMETER.sub(lambda match: "=" * len(match[0]), rest)):
        start = masked.rindex("@") + 1
        rest = rest[start:] if re.search(r"[/?#]", rest[:start]) else rest
    try:
        url = URL(f"{scheme}://{rest}", encoded=True)
        url.port  # noqa: B018 - raises unless it is a number
    except ValueError:
        return f"{scheme}://…"
    path = _SECRET_IN_PATH.sub(r"\1=", url.raw_path) if "/" in re.split(r"[?#]", rest)[0] else ""
    return f"{scheme}://{url.raw_authority.rpartition('@')[2]}{path}"


def redact_secrets(message: str) -> str:
    """Redact each address in `message`; a user may give an address wherever a path is expected."""
    return _ADDRESS_WITH_SECRET.sub(lambda match: redact_address(match[0]), message)
