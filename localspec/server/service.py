"""A loaded pair as a server."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import psutil

from localspec.chat.processor import RequestProcessor
from localspec.chat.prompt import open_prompts
from localspec.engine.request import Request
from localspec.llm.pair import Pair
from localspec.reporting import GIB, Reporter
from localspec.server.access import Access
from localspec.server.app import App
from localspec.server.listener import Listener
from localspec.server.observer import Observer
from localspec.server.worker import Worker

_MOST_CACHE_RAM, _SHARE_OF_FREE_RAM = 8 * GIB, 0.5

Work = Callable[[Callable[[], bool]], None]


@dataclass(frozen=True, kw_only=True)
class Service:
    access: Access = field(default_factory=Access)
    defaults: Request = field(default_factory=Request)
    template: tuple[str, str] | None = None
    reasoning: str | None = None
    max_queue: int = 64
    cache_ram: int | None = None

    @contextmanager
    def open(
        self, pair: Pair, listener: Listener, reporter: Reporter, observer: Observer
    ) -> Iterator[Work]:
        """Requests are taken from here on, and wait for the work to begin."""
        vocabulary, context = pair.vocabulary, pair.config.ctx
        prompts, stop = open_prompts(
            pair.target, vocabulary, self.template, self.reasoning, reporter
        )
        defaults = replace(self.defaults, stop=stop)
        processor = RequestProcessor(
            prompts,
            vocabulary,
            context,
            defaults,
            self.reasoning,
            finds_boundaries=pair.slots[0].needs_checkpoints,
        )
        if processor.native_format is None:
            reporter.notice(
                "The chat template has no known format for tools, so they are described in the "
                "system prompt."
            )
        spare = min(_MOST_CACHE_RAM, int(_SHARE_OF_FREE_RAM * psutil.virtual_memory().available))
        worker = Worker(pair, spare if self.cache_ram is None else self.cache_ram, observer)
        app = App(
            model=pair.target.name,
            context=context,
            processor=processor,
            worker=worker,
            access=self.access,
            observer=observer,
            max_queue=self.max_queue,
        )
        with listener.serving(app.asgi()):
            yield worker.work
