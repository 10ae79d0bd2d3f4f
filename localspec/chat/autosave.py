"""Saving a conversation whenever it changes."""

from contextlib import suppress
from pathlib import Path

from localspec.chat.library import chats_folder, remove_files, unused_path
from localspec.errors import LocalspecError
from localspec.messages.saved_chat import SavedChat, save_chat, saving_to
from localspec.reporting import Reporter
from localspec.store.files import open_private, private_folder


class Autosave:
    """A save never raises, or replaces a file that the user named or another process changed."""

    def __init__(self, reporter: Reporter, *, is_on: bool) -> None:
        self.is_on, self._reporter = is_on, reporter
        self.path: Path | None = None
        self._state: object = None
        self._has_failed = False

    @property
    def name(self) -> str | None:
        """A chat has a name only while its file holds the conversation as it now is."""
        return self.path.stem if self.is_on and self.path and not self._has_failed else None

    def go_on_in(self, path: Path | None) -> None:
        """Without a path, the next turn begins a new file."""
        self.path, self._state = path, _state_of(path)

    def save(self, chat: SavedChat) -> None:
        if not self.is_on:
            return
        if _state_of(self.path) != self._state:
            self.go_on_in(None)
        try:
            with saving_to(chats_folder()):
                self._write(chat)
            self._has_failed = False
        except LocalspecError as error:
            if not self._has_failed:
                self._reporter.notice(
                    f"This chat is not being saved. {error.cause} Try /save FILE."
                )
            self._has_failed = True

    def _write(self, chat: SavedChat) -> None:
        if not chat.conversation.turns:
            if self.path:
                remove_files(self.path)
            return self.go_on_in(None)
        private_folder(chats_folder())
        path = self.path or _claim()
        try:
            save_chat(chat, path)
        except LocalspecError:
            if not self.path:
                remove_files(path)
            raise
        return self.go_on_in(path)


def _claim() -> Path:
    """Another chat may begin in the same second."""
    while True:
        with suppress(FileExistsError), open_private(path := unused_path(), "x"):
            return path


def _state_of(path: Path | None) -> object:
    with suppress(OSError):
        return path and ((status := path.stat()).st_mtime_ns, status.st_size, status.st_ino)
    return None
