"""Draw docs/chat.png from a real chat in a terminal emulator. It needs DejaVu Sans Mono."""

import os
import re
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from testkit.clients.commands import Terminal

PICTURE = Path(__file__).parents[1] / "docs" / "chat.png"
ARGUMENTS = ("chat", "smollm2-1.7b", "--temperature", 0, "--tint", "--no-save")
QUESTION = "Add type hints to @sales.py, and explain each hint."
CODE = """def top_customers(totals, count):
    ranked = sorted(totals.items(), key=lambda item: item[1])
    return [name for name, total in ranked[-count:]]
"""
COLUMNS, ROWS, TOKENS = 81, 30, 215  # It is drawn once the context holds so many.
CELL, MARGIN, FONT_SIZE = (15, 29), 30, 25
BACKGROUND, TEXT = "#17181c", "#dcdfe6"
COLORS = {"green": "#7ed491", "cyan": "#6ccfdb", "magenta": "#d58cf0", "blue": "#82aaff"}
COLORS |= {"brown": "#e5c07b", "red": "#f0788a", "black": "#5c6070", "white": "#ffffff"}


def color(name, default):
    if re.fullmatch("[0-9a-f]{6}", name):
        return f"#{name}"
    return COLORS.get(name.removeprefix("bright"), default)


def is_ready(terminal):
    """The meter has just been drawn whole."""
    used = re.search(r"(\d+)/[\d,]+ ctx │\n╰.*╯\Z", terminal.text)
    return used and int(used[1]) >= TOKENS


def draw(rows):
    (width, height), faces = CELL, ("DejaVuSansMono.ttf", "DejaVuSansMono-Bold.ttf")
    fonts = [ImageFont.truetype(face, FONT_SIZE) for face in faces]
    size = COLUMNS * width + 2 * MARGIN, len(rows) * height + 2 * MARGIN
    pen = ImageDraw.Draw(image := Image.new("RGB", size, BACKGROUND))
    for row, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            x, y = MARGIN + column * width, MARGIN + row * height
            if cell.bg != "default":
                pen.rectangle((x, y, x + width, y + height - 1), color(cell.bg, BACKGROUND))
            pen.text((x, y), cell.data, color(cell.fg, TEXT), fonts[cell.bold])
    image.quantize(128).save(PICTURE, optimize=True)


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("sales.py").write_text(CODE)
        with Terminal(*ARGUMENTS, columns=COLUMNS, rows=ROWS) as terminal:
            terminal.wait_for_prompt()
            terminal.child.send(f"{QUESTION}\r")
            terminal.wait_until(lambda: is_ready(terminal))
            lines = terminal.text.split("\n")
            first = next(at for at, line in enumerate(lines) if "tokens of context" in line)
            draw(terminal.cells[first : len(lines)])


if __name__ == "__main__":
    main()
