"""Telling, by its name or its text, that a file in a folder may hold a key or a password."""

import re
from pathlib import Path

_DATA = r"json|ya?ml|toml|ini|cfg|conf|xml|txt|csv|properties"
_NAME = re.compile(
    rf"""id_(rsa|dsa|ecdsa|ed25519)([-_][\w-]*)?(\.(bak|old|txt))?
    | .*\.(pem|key|ppk|p8|p12|pfx|jks|keystore|kdbx|keytab|ovpn|env|tfvars|tfstate(\.backup)?)
    | (.*\.)?env\.(local|dev|development|prod|production|stage|staging|test|bak)
    | env | _?netrc | htpasswd | pgpass(\.conf)? | kubeconfig | token(\.({_DATA}))?
    | (.*[-_.])?(secrets?|credentials?|passwords?|api[-_]?keys?|service[-_]?account)
      (([-_.].*)?\.({_DATA}))?""",
    re.VERBOSE,
)
# Each pattern begins with a literal, which `re` finds many times faster than one of several.
_KEYS = [
    re.compile(pattern)
    for pattern in (
        r"PRIVATE KEY(?: BLOCK)?-----?(?:\s|\\[nr])*[\w+/:,= -]{20}",
        r"PuTTY-User-Key-File-\d",
        r"AGE-SECRET-KEY-1\w{20}",
        r"A[KS]IA[A-Z0-9]{16}\b",
        r"AIza[\w-]{35}",
        r"gh[pousr]_[A-Za-z0-9]{30}",
        r"github_pat_\w{30}",
        r"glpat-[\w-]{20}",
        r"hf_[A-Za-z0-9]{30}",
        r"npm_[A-Za-z0-9]{30}",
        r"pypi-AgE[\w-]{30}",
        r"sk-(?<![\w-]sk-)(?=[\w-]{0,200}[0-9A-Z])[\w-]{24}",
        r"k_live_[A-Za-z0-9]{16}",
        r"xox[abprs]-[\w-]{20}",
        r"eyJ[\w-]{10,200}\.eyJ[\w-]{10}",
        r"Bearer (?=[\w.~+/-]{0,200}\d)[\w.~+/-]{20}",
        r"://[\w.%-]{0,64}:(?!pass(?:word)?@)[\w!#%&*+.^~=-]{3,128}@[\w\[]",
    )
]
# In lower case: a name, and then a literal that is quoted, or else is the rest of its line.
_VALUE = (
    r"""["']?[ \t]{0,40}[:=][ \t]{0,4}"""
    r"""(?:(["'])([^\s"'<>${}()]{4,4096})\1|([^\s"'<>${}()\[\],;]{4,4096})[ \t]*$)"""
)
_PASSWORDS = ("pass(?:word|wd|phrase)", "pass(?<=_pass)", "secret(?:[-_]?key(?:_base)?)?")
_TOKENS = ("api[-_]?key", "access[-_]?key", "private[-_]?key", "token")
_ASSIGNMENTS = {name: re.compile(name + _VALUE, re.MULTILINE) for name in (*_PASSWORDS, *_TOKENS)}
_SETTINGS = re.compile(rf"(\.({_DATA}|sh|bat|ps1|local))?")
_NO_VALUE = re.compile(r"pass(word|wd)?:?|secret|true|false|null|none|str(ing)?|[*x.]+|%\w+%")
_SHORTEST_TOKEN = 12


def is_named_like_a_secret(path: Path) -> bool:
    return bool(_NAME.fullmatch(path.name.lower()))


def holds_a_secret(text: str, path: Path) -> bool:
    """Outside a file of settings, a value without quotes or digits is the name of a variable."""
    if any(pattern.search(text) for pattern in _KEYS):
        return True
    lower, is_settings = text.lower(), bool(_SETTINGS.fullmatch(path.suffix.lower()))
    for name, pattern in _ASSIGNMENTS.items():
        for found in pattern.finditer(lower):
            has_digit = bool(re.search(r"\d", value := found[2] or found[3]))
            if name in _TOKENS:  # Most tokens in a program are a parser's or a model's.
                is_secret = has_digit and len(value) >= _SHORTEST_TOKEN and not value.isdigit()
            else:
                is_secret = bool(found[2]) or has_digit or is_settings
            if is_secret and not _NO_VALUE.fullmatch(value):
                return True
    return False
