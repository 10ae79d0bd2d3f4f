"""What was read and what was left out, to be said before any work."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from localspec.reporting import counted
from localspec.store.folders import left_out_lines
from localspec.store.home import shown

_FILES_SHOWN = 8


@dataclass
class FileCount:
    path: Path
    format: str
    prompts: int = 0
    passages: int = 0
    skipped: Counter[str] = field(default_factory=Counter)

    @property
    def kind(self) -> str:
        """This is its format without the column, whose name is the user's text."""
        return self.format.partition(",")[0]


@dataclass
class Inventory:
    files: list[FileCount] = field(default_factory=list)
    left_out: dict[Path, str] = field(default_factory=dict)
    """Each file or whole folder has the reason."""

    @property
    def skipped(self) -> Counter[str]:
        return sum((file.skipped for file in self.files), Counter[str]())

    def lines(self, *, in_full: bool = False) -> list[str]:
        """Unless it is `in_full`, name only the files that give the most."""
        files, rest = self.files, list[FileCount]()
        if not in_full and len(files) > _FILES_SHOWN + 1:
            files = sorted(files, key=lambda file: -(file.prompts + file.passages))
            files, rest = files[:_FILES_SHOWN], files[_FILES_SHOWN:]
        lines = [f"Read {_amounts(self.files)} from {counted(len(self.files), 'file')}."]
        lines += (f"  {shown(file.path)} ({file.format}): {_summary([file])}" for file in files)
        if rest:
            formats = Counter(file.kind for file in rest).most_common()
            kinds = ", ".join(f"{name}: {count:,}" for name, count in formats)
            lines.append(f"  {len(rest):,} more ({kinds}): {_summary(rest)}")
        return [*lines, *left_out_lines(self.left_out, in_full=in_full)]

    def to_json(self) -> dict[str, Any]:
        return {
            "files": [vars(file) | {"path": str(file.path)} for file in self.files],
            "left_out": [{"path": str(path), "reason": it} for path, it in self.left_out.items()],
        }


def _summary(files: list[FileCount]) -> str:
    skipped = Inventory(files).skipped.items()
    return _amounts(files) + "".join(f"; skipped {count:,}: {reason}" for reason, count in skipped)


def _amounts(files: list[FileCount]) -> str:
    prompts, passages = sum(file.prompts for file in files), sum(file.passages for file in files)
    if prompts and passages:
        return f"{counted(prompts, 'prompt')} and {counted(passages, 'passage')}"
    return counted(passages, "passage") if passages else counted(prompts, "prompt")
