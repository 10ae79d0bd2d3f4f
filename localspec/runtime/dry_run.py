"""llama.cpp's own account of a context's buffers, without allocating them or reading weights.

It runs in a child process, so that a file that aborts llama.cpp costs only that process, and
nothing that it loaded stays in our memory. Requests and answers are lines of JSON.
"""

import functools
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import msgspec

from localspec.config import Placement
from localspec.errors import CacheSizeError, CacheTypeError, CrashError, LocalspecError
from localspec.reporting import MIB
from localspec.runtime.layout import WHOLE_IMAGE_TOKENS, Buffers, Layout, Wiring
from localspec.runtime.library.aborts import KILLED, LACKS_INSTRUCTIONS, why_it_ended

# The "buffer size" lines of caches read 0 in a dry run. These do not.
_CACHE_LINE = re.compile(r"size = +([\d.]+) MiB \( *\d+ cells, +\d+ layers,.*?(rs_seq|, K )")
_COMPUTE_LINE = re.compile(r": +(\S.*?) compute buffer size = +([\d.]+) MiB")
_ERRORS = {error.__name__: error for error in (LocalspecError, CacheTypeError)}
_NOT_THE_FILES_FAULT = {
    LACKS_INSTRUCTIONS: "Run `localspec setup`, or else `localspec setup --from-source`.",
    KILLED: "Close other programs, or lower --ctx.",
}
_TOKENIZER_SECONDS = 30
CPU_ALONE = Placement(gpu_layers=0)
_log = logging.getLogger("localspec.llama")


@dataclass(frozen=True)
class DryHead:
    name: str
    shards: tuple[str, ...]
    wiring: Wiring


_Request = tuple[str, tuple[str, ...], Layout, Placement, DryHead | None, str | None]


class DryRun:
    def __init__(self) -> None:
        self._complaints = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._child = subprocess.Popen(
            # -P keeps the working directory off its path.
            [sys.executable, "-P", "-m", __name__, str(_log.getEffectiveLevel())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._complaints,
            text=True,
            env=os.environ | {"GGML_NO_BACKTRACE": "1"},
        )

    def measure(
        self,
        name: str,
        shards: Sequence[Path],
        layout: Layout,
        *,
        placement: Placement = CPU_ALONE,
        head: DryHead | None = None,
        projector: str | None = None,
    ) -> Buffers:
        """A `projector` is only tried out, for which its weights are read."""
        assert self._child.stdin is not None and self._child.stdout is not None
        files = tuple(map(str, shards))
        request = msgspec.to_builtins((name, files, layout, placement, head, projector))
        with suppress(OSError):  # A child that has died is explained below.
            print(json.dumps(request), file=self._child.stdin, flush=True)
        match json.loads(self._child.stdout.readline() or "null"):
            case {"buffers": buffers}:
                return Buffers(**buffers)
            case {"error": error, "cause": cause, "fix": fix}:
                self._last_words()
                raise _ERRORS.get(error, LocalspecError)(cause, fix)
        status = self._child.wait()  # Its pipe closes while it still counts as alive.
        reason = why_it_ended(status, self._last_words())
        if fix := _NOT_THE_FILES_FAULT.get(reason):
            raise LocalspecError(f"llama.cpp stopped: {reason}.", fix)
        if reason.startswith("pre-allocated tensor (cache_"):
            cache = f"{layout.cells:,} tokens of {layout.kv_type} cache"
            raise CacheSizeError(
                f"The GPU cannot run {name} with {cache}.",
                "Lower --ctx, or choose another --kv-type.",
            )
        cause = f"llama.cpp crashes on {projector or (head.name if head else name)}"
        if layout.kv_type != "f16":
            with closing(DryRun()) as again:  # This raises if the cache's type is not to blame.
                plain = replace(layout, kv_type="f16")
                again.measure(
                    name, shards, plain, placement=placement, head=head, projector=projector
                )
            raise CacheTypeError(
                f"{cause} with a {layout.kv_type} cache: {reason}.", "Use --kv-type f16."
            )
        raise CrashError(
            f"{cause}: {reason}.", "It runs other models here, so choose another file of this one."
        )

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def close(self) -> None:
        self._child.kill()
        self._child.communicate()
        self._complaints.close()

    def _last_words(self) -> str:
        """Return the child's last line after a failure. For --verbose, its whole log joins ours."""
        self._complaints.seek(0)
        _log.debug("%s", log := self._complaints.read().strip())
        return log.rpartition("\n")[2].strip()


def read_buffers(log: Sequence[str]) -> Buffers:
    kv_cache = recurrent_state = 0.0
    compute: dict[str, float] = {}  # by device
    for line in log:
        if (cache := _CACHE_LINE.search(line)) and cache[2] == "rs_seq":
            recurrent_state += float(cache[1])
        elif cache:
            kv_cache += float(cache[1])
        elif buffer := _COMPUTE_LINE.search(line):
            compute[buffer[1]] = float(buffer[2])
    on_gpus = [size for name, size in compute.items() if not re.match(r"CPU|.*_Host", name)]
    on_host = sum(compute.values()) - sum(on_gpus)
    device, host = (max(on_gpus), on_host) if on_gpus else (on_host, 0)
    return Buffers(*(round(mib * MIB) for mib in (kv_cache, recurrent_state, device, host)))


@contextmanager
def deadline(seconds: float, last_words: str) -> Iterator[None]:
    """End the child after so long, which is the only way to stop a native call."""

    def give_up() -> None:
        print(last_words, file=sys.stderr, flush=True)
        os._exit(1)

    (timer := threading.Timer(seconds, give_up)).start()
    try:
        yield
    finally:
        timer.cancel()


def _serve() -> None:
    from localspec.runtime.base_context import BaseContext
    from localspec.runtime.library import native
    from localspec.runtime.model import Model
    from localspec.runtime.projector import Projector

    @functools.cache
    def load(name: str, shards: tuple[str, ...], placement: Placement, with_head: bool) -> Model:
        return Model(list(map(Path, shards)), placement, name=name, dry=True, with_head=with_head)

    def measure(request: _Request) -> Buffers:
        name, shards, layout, placement, head, projector = request
        model = load(name, shards, placement, bool(head and not head.shards))
        # In a MinGW build, a C++ exception that reaches ctypes can hang in place of aborting.
        with deadline(_TOKENIZER_SECONDS, "its tokenizer never finishes"):
            model.check_tokenizer()
        if projector:
            Projector(Path(projector), model, None, 1, WHOLE_IMAGE_TOKENS, layout.batch).close()
        with native.captured_log() as log, closing(BaseContext(model, layout, 1)) as target:
            if head is None:
                return read_buffers(log)
            if head.shards:
                model = load(head.name, head.shards, placement, True)
            log.clear()  # Only the head's own buffers count.
            with closing(BaseContext(model, head.wiring.layout(layout), 1, (head.wiring, target))):
                return read_buffers(log)

    # A backend that prints must not spoil an answer.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for line in sys.stdin:
        try:
            buffers = measure(msgspec.convert(json.loads(line), _Request))
            answer: object = {"buffers": asdict(buffers)}
        except LocalspecError as error:
            answer = {"error": type(error).__name__, "cause": error.cause, "fix": error.fix}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    logging.basicConfig(level=int(sys.argv[1]), format="%(message)s")
    _serve()
    os._exit(0)  # Metal would abort over the models that are still loaded.
