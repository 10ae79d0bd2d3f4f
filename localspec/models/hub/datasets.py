"""The Parquet files of a dataset on the Hub, kept in the Hugging Face cache."""

import re
from pathlib import Path

import huggingface_hub as hub

from localspec.errors import SourceUnavailableError, writing_under
from localspec.models.hub.download import progress_class
from localspec.models.hub.failures import explained_failures
from localspec.models.hub.repository import TIMEOUT_SECONDS, cached_repositories
from localspec.reporting import Reporter


def download_split(repo: str, config: str, reporter: Reporter) -> list[Path]:
    shard = re.compile(rf"{re.escape(config)}/test-\d+-of-(\d+)\.parquet")
    try:
        with explained_failures(repo):
            info = hub.dataset_info(repo, timeout=TIMEOUT_SECONDS, files_metadata=True)
    except SourceUnavailableError:
        if cached := _cached_shards(repo, shard):
            return cached
        raise
    sizes = {file.rfilename: file.size for file in info.siblings or ()}
    if not (names := sorted(filter(shard.fullmatch, sizes))):
        offered = sorted({name.partition("/")[0] for name in sizes if name.endswith(".parquet")})
        raise SourceUnavailableError(
            f"{repo} has no part called {config}.", f"It has: {', '.join(offered) or 'none'}."
        )
    return [_download(repo, name, sizes[name], reporter) for name in names]


def _download(repo: str, name: str, size: int | None, reporter: Reporter) -> Path:
    with (
        writing_under("HF_HOME"),
        explained_failures(repo),
        reporter.task(f"Fetching {name}", total_bytes=size) as advance,
    ):
        progress = progress_class(advance)
        return Path(hub.hf_hub_download(repo, name, repo_type="dataset", tqdm_class=progress))


def _cached_shards(repo: str, shard: re.Pattern[str]) -> list[Path]:
    for cached in cached_repositories().repos:
        if (cached.repo_type, cached.repo_id) != ("dataset", repo):
            continue
        for snapshot in sorted(cached.revisions, key=lambda each: -each.last_modified):
            root = snapshot.snapshot_path
            names = (file.file_path.relative_to(root).as_posix() for file in snapshot.files)
            found = list(filter(None, map(shard.fullmatch, sorted(names))))
            if found and len(found) == int(found[0][1]):
                return [root / each[0] for each in found]
    return []
