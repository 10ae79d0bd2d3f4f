"""The sections of `localspec show`, which are Ollama's."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

import numpy as np

from localspec.models.gguf.local import LocalModel

Section = Sequence[Sequence[object]]
_LINES_SHOWN, _ITEMS_SHOWN, _CHARACTERS_SHOWN = 2, 3, 80


def sections_text(sections: Mapping[str, Section]) -> str:
    """A section without rows is left out."""
    blocks = (
        "\n".join([f"  {title}", *(f"    {line}" for line in aligned(rows))])
        for title, rows in sections.items()
        if rows
    )
    return "\n\n".join(blocks)


def aligned(rows: Section) -> list[str]:
    """Nothing is folded or cut, so that a script can take a row's words."""
    cells = [[" ".join(str(cell).split("\n")) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*cells, fillvalue="")]
    return ["    ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def first_lines(text: str) -> Section:
    lines = [[line.strip()] for line in text.split("\n") if line.strip()]
    return lines if len(lines) <= _LINES_SHOWN else [*lines[:_LINES_SHOWN], ["..."]]


def header_sections(files: LocalModel) -> dict[str, Section]:
    return {
        "Metadata": [(key, _brief(it)) for key, it in sorted(files.header.metadata.items())],
        "Tensors": [(it.name, it.type, list(it.shape[::-1])) for it in files.tensors],
    }


def _brief(value: object) -> str:
    if isinstance(value, list | np.ndarray):
        more = f" ...+{len(value) - _ITEMS_SHOWN} more" if len(value) > _ITEMS_SHOWN else ""
        return f"[{' '.join(map(_brief, value[:_ITEMS_SHOWN]))}{more}]"
    if isinstance(value, float):
        return f"{value:g}"
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}..."
