"""Putting text on the clipboard."""

import base64

import pyperclip
from rich.console import Console


def copy(text: str, console: Console) -> bool:
    """Return False if only the terminal could be asked, as over SSH, which never says if it did."""
    data = text.encode(errors="replace")
    try:
        pyperclip.copy(data.decode())
    except pyperclip.PyperclipException:
        print(
            f"\x1b]52;c;{base64.b64encode(data).decode()}\a", end="", file=console.file, flush=True
        )
        return False
    return True
