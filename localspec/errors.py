"""The errors that users see."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class LocalspecError(Exception):
    """The user can act on this failure, so it is shown as a cause and a fix, with no traceback."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause} {fix}")
        self.cause = cause
        self.fix = fix


class SourceUnavailableError(LocalspecError):
    """One place does not give a model. Another may."""


class CacheTypeError(LocalspecError):
    """A model cannot keep its cache in this type."""


class CacheSizeError(CacheTypeError):
    """A GPU cannot address one layer's cache, however much memory it has."""


class CrashError(LocalspecError):
    """llama.cpp ended a child process. The file may be to blame, or the build."""


class InstructionsError(LocalspecError):
    """A build of llama.cpp is for another processor."""


class EmbeddingModelError(LocalspecError):
    """A model that gives vectors was named where one that writes is needed."""


class GrammarError(LocalspecError):
    """A reply cannot be held to a schema."""


class OptionError(LocalspecError):
    """An option of a request cannot be served."""

    def __init__(self, option: str, cause: str, fix: str, *, code: str | None = None) -> None:
        super().__init__(cause, fix)
        self.option, self.code = option, code


class ClosedError(LocalspecError):
    def __init__(self) -> None:
        super().__init__("The model is closed.", "Load it again.")


class NoModelError(LocalspecError):
    """Neither the new model nor the old one would load."""


class CancelledError(Exception):
    """A job was given up before it had anything to show."""


class AllocationError(LocalspecError):
    def __init__(self, cause: str, fix: str = "Lower --ctx, or choose a smaller quant.") -> None:
        super().__init__(cause, fix)


class PromptTooLongError(LocalspecError):
    def __init__(self, prompt_tokens: int, context: int, *, is_estimate: bool = False) -> None:
        self.is_estimate = is_estimate
        length = f"about {prompt_tokens:,}" if is_estimate else f"{prompt_tokens:,}"
        super().__init__(
            f"The prompt is {length} tokens long, which leaves no room for a reply in a context "
            f"of {context:,}.",
            "Shorten it, or raise --ctx.",
        )
        self.prompt_tokens, self.context = prompt_tokens, context


def explained(error: Exception) -> LocalspecError:
    """Express any failure as a cause and a fix."""
    match error:
        case LocalspecError():
            return error
        case MemoryError():
            return AllocationError("The memory ran out.")
        case RuntimeError() if str(error).startswith("Failed to load shared library"):
            reason = str(error).rpartition("': ")[2].rstrip(".")
            return LocalspecError(f"llama.cpp does not load: {reason}.", "Run `localspec setup`.")
        case OSError():
            place = f": {error.filename}" if error.filename else ""
            fix = "Check the path, its permissions and the free disk space, and try again."
            if error.errno in _DISK_FULL:
                fix = "Free some space where the output goes, and try again."
            return LocalspecError(f"{error.strerror or error}{place}.", fix)
    detail = str(error).strip().partition("\n")[0][:200]
    return LocalspecError(
        f"localspec failed unexpectedly ({type(error).__name__}: {detail}).",
        "Please report it, with the traceback that --verbose shows.",
    )


@contextmanager
def writing_under(variable: str) -> Iterator[None]:
    """The block writes to the folder that this environment variable moves."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL:
            raise
        fix = f"Free some space, or move {variable}, and try again."
        raise LocalspecError(explained(error).cause, fix) from error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LocalspecError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
