"""A model of which only the headers were fetched, and sparse files that llama.cpp takes for it."""

import os
from dataclasses import dataclass
from pathlib import Path

from localspec.models.checked import Gguf

_PROBE_BYTES = 8 * 2**20


@dataclass(frozen=True)
class DistantModel(Gguf):
    starts: tuple[bytes, ...]
    """Of each shard: its header at least."""
    sizes: tuple[int, ...]
    repo: str
    sidecars: tuple[str, ...]
    """The repository's MTP heads, best first."""

    def write_stand_in(self, folder: Path) -> tuple[Path, ...] | None:
        """None where the holes would take disk space, as on NTFS and exFAT."""
        paths = tuple(folder / f"{index}.gguf" for index in range(len(self.sizes)))
        try:
            if not _has_sparse_files(folder):
                return None
            for path, start, size in zip(paths, self.starts, self.sizes, strict=True):
                path.write_bytes(start)
                os.truncate(path, size)
        except OSError:  # a limit on file size, or a full disk
            return None
        return paths


def _has_sparse_files(folder: Path) -> bool:
    probe = folder / "probe"
    probe.touch()
    os.truncate(probe, _PROBE_BYTES)
    blocks: int | None = getattr(probe.stat(), "st_blocks", None)  # Windows does not say.
    return blocks is not None and blocks * 512 < _PROBE_BYTES // 2
