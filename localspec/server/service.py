"""A server, put together from its parts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from localspec.errors import EmbeddingModelError
from localspec.models.library.known_paths import remember_path
from localspec.models.presets import configured
from localspec.models.resolve import obtain
from localspec.plan.hardware.choose import this_machine
from localspec.plan.prepare import prepare
from localspec.reporting import Reporter
from localspec.server.access import Access
from localspec.server.app import App
from localspec.server.handlers import Handlers
from localspec.server.listener import Listener
from localspec.server.loading import Loader, ModelSettings
from localspec.server.observer import Observer
from localspec.server.offers import Offer, Offers
from localspec.server.pool import ModelPool


@dataclass(frozen=True, kw_only=True)
class Service:
    access: Access = field(default_factory=Access)
    also: Sequence[str] = ()
    max_queue: int = 64
    cache_ram: int | None = None
    keep_seconds: float | None = None

    @contextmanager
    def open(
        self,
        model: str,
        settings: ModelSettings,
        listener: Listener,
        reporter: Reporter,
        observer: Observer,
    ) -> Iterator[ModelPool]:
        """Load the default model. Requests are then taken, and wait for the pool to `work`."""
        others = [
            Offer.of(
                obtain(
                    each, reporter, may_embed=True, with_projector=settings.config.images != "off"
                )
            )
            for each in self.also
        ]
        loader = _loader_for(model, settings, reporter)
        with ModelPool(
            loader, observer, cache_ram=self.cache_ram, keep_seconds=self.keep_seconds
        ) as pool:
            handlers = Handlers(pool, Offers([loader.default, *others], observer.notice), observer)
            with listener.serving(App(handlers, self.access, observer, self.max_queue).asgi()):
                yield pool


def _loader_for(model: str, settings: ModelSettings, reporter: Reporter) -> Loader:
    machine = this_machine(configured(model, settings.config), reporter)
    try:
        plan = prepare(model, settings.drafts, settings.config, reporter, machine)
    except EmbeddingModelError:
        if not (files := obtain(model, reporter, may_embed=True)).embeds:
            raise  # It is a draft that embeds.
        return Loader(files, machine, settings, reporter)
    remember_path(plan.target.files)
    return Loader(plan, machine, settings, reporter)
