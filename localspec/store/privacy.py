"""Taking folders and the user's name out of text that will be posted."""

import functools
import getpass
import re
from collections.abc import Iterable
from contextlib import suppress

from localspec.store.home import user_path

FOLDER = re.compile(r"(?<![^\s\"'=(])(?:[~.]*|[A-Za-z]:)[/\\](?:[^/\\]*[/\\])*(?=[^\s/\\])")


def without_private_detail(text: str) -> str:
    return without_user(FOLDER.sub("", text))


def without_user(text: str) -> str:
    for name in _user_names():
        text = re.sub(rf"(?<![^\W\d_]){re.escape(name)}(?![^\W\d_])", "user", text, flags=re.I)
    return text


@functools.cache
def _user_names() -> Iterable[str]:
    names = {user_path("~").name}
    with suppress(KeyError, OSError):  # A container's user may have none.
        names.add(getpass.getuser())
    return sorted((name for name in names if len(name) > 1), key=len, reverse=True)
