"""The server's folder of caches, and the threads that read and write it."""

import logging
import shutil
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from localspec.llm.caches.file import ModelCopy, file_size, write_copy
from localspec.reporting import Reporter, format_size
from localspec.store.caches import cache_files, prompt_cache_folder
from localspec.store.files import private_folder, remove_scratch

_BUSY_SECONDS_A_BLOCK = 1.0  # A server that is never idle still writes, but too slowly to matter.
_SHARE_OF_FREE_DISK = 0.5
_log = logging.getLogger(__name__)


class DiskCache:
    """All models share it, and several servers its folder."""

    def __init__(
        self, limit: int, notice: Callable[[str], None], *, keeps_conversations: bool = False
    ) -> None:
        self.folder, self.keeps_conversations = prompt_cache_folder(), keeps_conversations
        self.limit, self._notice, self._has_failed = limit, notice, False
        self.reader, self._writer = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self._busy: set[Hashable] = set()
        self._idle, self._unwritten = threading.Event(), set[Path]()
        self._idle.set()

    @contextmanager
    def open(self, reporter: Reporter) -> Iterator[None]:
        """Leaving it waits for the writes."""
        if self.limit and self.folder.is_dir():  # A server was killed, or had a higher limit.
            self._writer.submit(self._locked, lambda: self._make_room(0))
        try:
            yield
        finally:
            self._idle.set()
            self.reader.shutdown(cancel_futures=True)
            if self.is_writing:
                reporter.notice("Saving the prompt cache.")
            self._writer.shutdown()

    def note_work(self, model: Hashable, *, is_busy: bool) -> None:
        """Writing takes a core, so it waits while any model is at work."""
        (self._busy.add if is_busy else self._busy.discard)(model)
        (self._idle.clear if self._busy else self._idle.set)()

    @property
    def is_writing(self) -> bool:
        return bool(self._unwritten)

    def write(self, path: Path, copy: ModelCopy, replaced: Sequence[Path] = ()) -> None:
        def work() -> None:
            size = file_size(copy)
            if size > self.limit:
                raise OSError(f"a prompt needs {format_size(size)}, which is over --cache-disk")
            self._make_room(size)
            if size > _SHARE_OF_FREE_DISK * shutil.disk_usage(self.folder).free:
                raise OSError("the disk has too little room")
            write_copy(path, copy, lambda _: self._wait_for_idle())
            self._has_failed = False
            for old in set(replaced) - {path}:
                _remove(old)

        if path not in self._unwritten:
            self._unwritten.add(path)
            written = self._writer.submit(self._locked, work)
            written.add_done_callback(lambda _: self._unwritten.discard(path))

    def _wait_for_idle(self) -> None:
        self._idle.wait(_BUSY_SECONDS_A_BLOCK)

    def _locked(self, work: Callable[[], None]) -> None:
        try:
            with FileLock(private_folder(self.folder).with_suffix(".lock")):
                work()
        except OSError as error:
            _log.debug("A cache could not be written.", exc_info=True)
            if not self._has_failed:
                cause = error.strerror or error
                self._notice(f"A prompt was not cached on disk, and will be read again: {cause}.")
            self._has_failed = True

    def _make_room(self, size: int) -> None:
        remove_scratch(self.folder)
        files = sorted(cache_files(self.folder), key=lambda file: file[1].st_mtime)
        excess = size + sum(status.st_size for _, status in files) - self.limit
        for path, status in files:
            if excess > 0 and _remove(path):
                excess -= status.st_size
        if excess > 0:
            raise OSError("other servers are reading the files that would have to go")


def _remove(path: Path) -> bool:
    """Windows keeps a file that is being read."""
    with suppress(OSError):
        path.unlink(missing_ok=True)
        return True
    return False
