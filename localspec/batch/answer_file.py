"""The output of a batch, from which a later run goes on.

Rows are appended in the order of the questions. One that is finished before its turn waits in a
second file beside the output, so a kill loses neither. Each row has a fingerprint of its question
and of the settings, by which a run knows its own output. A row that failed is asked again, and
stays in the output until the end of a run that has a new one.
"""

import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from localspec.batch.questions import AnswerRow, Key, Question
from localspec.errors import LocalspecError, reading
from localspec.store.files import replacing
from localspec.store.home import shown

_SUFFIXES = (".jsonl", ".ndjson")
# JSON allows these in a string, but UTF-8, a terminal or a reader of lines would trip over them.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_ROW_START = b'{"index": 1, "turn": 1, "fingerprint": "'


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    if path.suffix.lower() not in _SUFFIXES or (path.exists() and not path.is_file()):
        cause = f"{shown(path)} cannot take the answers, which are a file of JSON Lines."
        raise LocalspecError(cause, "Give --out a name such as answers.jsonl.")
    for given in inputs:
        if path.resolve().is_relative_to(given.resolve()):
            cause = f"{shown(path)} would be read as prompts, from {shown(given)}."
            raise LocalspecError(cause, "Give --out another place.")


class AnswerFile:
    def __init__(self, path: Path, questions: Sequence[Question]) -> None:
        """Refuse a file that is not these questions' output. The caller keeps other runs out."""
        self.path, self.questions = path, questions
        self.rows: dict[Key, AnswerRow] = {}
        self._by_key = {question.key: question for question in questions}
        self._output = _RowFile(path)
        self._waiting = _RowFile(Path(f"{os.path.realpath(path)}.localspec-waiting"))
        if not path.exists():  # The user has deleted it, to start afresh.
            self._waiting.clear()
        written, waiting = self._output.read(), self._waiting.read()
        for at, row in enumerate(written):
            if [self._take(row, path)] != [question.key for question in questions[at : at + 1]]:
                raise _refusal(path, f"has lost or gained a row, at row {at + 1:,}")
        for row in waiting:
            self._take(row, self._waiting.path)
        self._written = len(written)
        self._is_outdated = written != list(self.rows.values())[: len(written)]
        self._output.mend()
        self._write_in_order()

    @property
    def unanswered(self) -> list[Question]:
        return [
            it for it in self.questions if it.key not in self.rows or self.rows[it.key]["error"]
        ]

    def add(self, row: AnswerRow) -> None:
        """The row is on the disk when this returns."""
        key = row["index"], row["turn"]
        upcoming = [it.key for it in self.questions[self._written : self._written + 1]]
        if [key] != upcoming:
            self._waiting.append([row])
            self._is_outdated |= not upcoming or key < upcoming[0]
        self.rows[key] = row
        self._write_in_order()

    def replace_failed(self) -> None:
        """Put new rows in the place of those that had failed."""
        if self._is_outdated:
            self._output.replace(self.rows[it.key] for it in self.questions[: self._written])
            self._is_outdated = False
            self._write_in_order()

    def _write_in_order(self) -> None:
        end = self._written
        while end < len(self.questions) and self.questions[end].key in self.rows:
            end += 1
        if end > self._written:
            self._output.append([self.rows[it.key] for it in self.questions[self._written : end]])
            self._written = end
        if end == len(self.rows) and not self._is_outdated:
            self._waiting.clear()

    def _take(self, row: AnswerRow, path: Path) -> Key:
        """A prompt that failed may since have been changed, as its error advised."""
        key = row["index"], row["turn"]
        if row["fingerprint"].partition("-")[0] != self.questions[0].settings:
            raise _refusal(path, "holds the answers of another model, or with other settings")
        question = self._by_key.get(key)
        if not question or not (row["error"] or row["fingerprint"] == question.fingerprint):
            raise _refusal(path, f"holds the answers to other prompts, such as number {key[0]:,}")
        if key not in self.rows or self.rows[key]["error"]:
            self.rows[key] = row
        return key


class _RowFile:
    """This is a file of rows, whose last may have been torn by a kill or a full disk."""

    def __init__(self, path: Path) -> None:
        self.path, self._size = path, 0
        self._whole_size: int | None = None
        """The whole rows end here, until the file has been mended."""
        self._lacks_newline = False

    def read(self) -> list[AnswerRow]:
        rows, end = list[AnswerRow](), 0
        with reading(self.path), suppress(FileNotFoundError), self.path.open("rb") as file:
            for line in file:
                self._size += len(line)
                if row := _row_in(line):
                    rows.append(row)
                    end, self._lacks_newline = self._size, not line.endswith(b"\n")
                elif line.strip() and not _is_torn(line, is_first=not rows):
                    raise _refusal(self.path, "holds something other than a batch's answers")
        self._whole_size = end
        return rows

    def mend(self) -> None:
        self.append([])

    def append(self, rows: Sequence[AnswerRow]) -> None:
        data = b"\n" * self._lacks_newline + b"".join(map(_line, rows))
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                self._check_unchanged()
                if self._whole_size is not None and self._whole_size < self._size:
                    self._size = file.truncate(self._whole_size)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            cause = f"Cannot write {shown(self.path)}: {error.strerror}."
            fix = "Check its disk and its permissions. The same command then goes on."
            raise LocalspecError(cause, fix) from error
        self._size, self._whole_size, self._lacks_newline = self._size + len(data), None, False

    def replace(self, rows: Iterable[AnswerRow]) -> None:
        self._check_unchanged()
        with replacing(self.path) as scratch, scratch.open("wb") as file:
            file.writelines(map(_line, rows))
        self._size = self.path.stat().st_size

    def clear(self) -> None:
        self.path.unlink(missing_ok=True)
        self._size, self._whole_size, self._lacks_newline = 0, None, False

    def _check_unchanged(self) -> None:
        if self.path.stat().st_size != self._size:
            cause = f"Another program has changed {shown(self.path)} during this run."
            raise LocalspecError(cause, "Run the command again when it has finished.")


def _line(row: AnswerRow) -> bytes:
    text = json.dumps(row, ensure_ascii=False)
    return (_UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n").encode()


def _row_in(line: bytes) -> AnswerRow | None:
    with suppress(ValueError, RecursionError):
        match row := json.loads(line):
            case {"index": int(), "turn": int(), "fingerprint": str(), "text": _, "error": _}:
                return dict(row)
    return None


def _is_torn(line: bytes, *, is_first: bool) -> bool:
    """Only the last line has no end. After a power failure, it may be filled with zeros."""
    with suppress(ValueError, RecursionError):
        json.JSONDecoder().raw_decode(line.decode(errors="replace"))
        return line.endswith(b"\0")  # A whole value is here, so nothing was cut from it.
    start = line.rstrip(b"\0")
    if is_first:
        is_ours = _ROW_START.startswith(re.sub(rb"\d+", b"1", start)[: len(_ROW_START)])
    else:
        is_ours = start[:1] in (b"", b"{")
    return is_ours and not line.endswith(b"\n")


def _refusal(path: Path, problem: str) -> LocalspecError:
    fix = "Give --out another name, or delete that file to start afresh."
    return LocalspecError(f"{shown(path)} {problem}.", fix)
