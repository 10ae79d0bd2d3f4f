"""The Parquet files of a dataset on the Hub, kept in the Hugging Face cache."""

import re
from pathlib import Path

from localspec.errors import SourceUnavailableError
from localspec.models.hub.download import download
from localspec.models.hub.repository import Repository
from localspec.reporting import Reporter


def download_split(repo: str, config: str, reporter: Reporter) -> list[Path]:
    repository = Repository(repo, "main", "dataset")
    pattern = re.compile(rf"{re.escape(config)}/test-\d+-of-(\d+)\.parquet")
    shards = list(filter(None, map(pattern.fullmatch, sorted(repository.names))))
    if repository.failure and not (shards and len(shards) == int(shards[0][1])):
        raise repository.failure  # The cache lacks some of the shards.
    if not shards:
        parts = {name.partition("/")[0] for name in repository.names if name.endswith(".parquet")}
        fix = f"It has: {', '.join(sorted(parts)) or 'none'}."
        raise SourceUnavailableError(f"{repo} has no part called {config}.", fix)
    files = [repository.file(shard[0]) for shard in shards]
    for file in files:
        download(file, reporter)
    return [file.path for file in files]
