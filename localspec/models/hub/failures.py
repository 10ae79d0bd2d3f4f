"""The Hub client's failures and waits, in words for the user."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

import httpx2
from huggingface_hub import constants, errors

from localspec.errors import SourceUnavailableError
from localspec.reporting import Reporter

_LOG_IN = "run `hf auth login` or set HF_TOKEN"


@contextmanager
def announced_waits(reporter: Reporter) -> Iterator[None]:
    """The client waits as long as the Hub asks, which may be minutes, and says so in its log."""

    until = 0.0  # Several streams meet one limit.

    def announce(record: logging.LogRecord) -> bool:
        nonlocal until
        wait = re.match(r"(?:Rate limited\. Waiting|Retrying in) (\d+)", record.getMessage())
        if wait and record.created >= until:
            until = record.created + int(wait[1])
            reporter.notice(f"The Hub limits requests. Trying again in {wait[1]} s.")
        return record.levelno >= shown_from

    log = logging.getLogger("huggingface_hub.utils._http")
    level, shown_from = log.level, log.getEffectiveLevel()
    log.setLevel(min(shown_from, logging.WARNING))
    log.addFilter(announce)
    try:
        yield
    finally:
        log.removeFilter(announce)
        log.setLevel(level)


@contextmanager
def explained_failures(repo: str) -> Iterator[None]:
    """Turn the client's exceptions into a cause and a fix."""
    try:
        yield
    except (
        httpx2.HTTPError,
        errors.OfflineModeIsEnabled,
        errors.LocalEntryNotFoundError,
        errors.XetDownloadError,
        ValueError,  # an invalid name, or an answer that is not JSON
    ) as error:
        raise SourceUnavailableError(*_explain(repo, error)) from error


def _explain(repo: str, error: Exception) -> tuple[str, str]:
    match error:
        case errors.GatedRepoError():
            return (
                f"{repo} is gated.",
                f"Accept its terms at https://huggingface.co/{repo}, then {_LOG_IN}.",
            )
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                f"The repository {repo} does not exist, or is private.",
                f"Check the name. For a private one, {_LOG_IN}.",
            )
        case errors.RevisionNotFoundError():
            return f"{repo} has no such revision.", "Check the branch or commit."
        case errors.OfflineModeIsEnabled():
            return (
                f"Cannot fetch from {repo} while HF_HUB_OFFLINE is set.",
                "Unset it to download.",
            )
        case errors.HfHubHTTPError():
            status = error.response.status_code
            fixes = {
                401: f"To log in, {_LOG_IN}.",
                403: "Check that your token and your network allow it.",
                404: "Check the name.",
                429: f"That is its limit on requests: wait some minutes, or {_LOG_IN}.",
            }
            return f"The Hub refused {repo} (HTTP {status}).", fixes.get(status, "Try again later.")
    detail = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return (
        f"Cannot reach {repo} at {constants.ENDPOINT}: {detail}.",
        "Check your connection and HF_ENDPOINT, then run the command again.",
    )
