"""Where a chat's model runs: in a server that has it, or else in this process."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from localspec.chat.model import ChatModel
from localspec.chat.model_on_server import ModelOnServer, ServerLink
from localspec.config import KEY_VARIABLE
from localspec.errors import LocalspecError
from localspec.llm.options import ModelOptions
from localspec.llm.remote.connection import Connection
from localspec.models.names import Library, NamedModel, resolve
from localspec.reporting import Reporter
from localspec.sampling import ReplySettings
from localspec.store.servers import RunningServer, running_servers


class ModelOpener(ExitStack):
    """Leaving it frees whatever it has loaded."""

    def __init__(
        self, reporter: Reporter, *, host: str | None, may_serve: bool, keep_alive: str | None
    ) -> None:
        super().__init__()
        self._reporter, self._may_serve, self._keep_alive = reporter, may_serve, keep_alive
        key = os.environ.get(KEY_VARIABLE)
        self._host = None if host is None else Connection.to_host(host, key, reporter)

    def open(self, model: str, options: ModelOptions) -> ChatModel:
        if self._host:
            return self._on_host(self._host, model, options)
        if served := self._served(model, options, may_load=True):
            return served
        from localspec.chat.own_model import OwnModel  # It loads llama.cpp.
        from localspec.llm.llm import LLM

        if self._keep_alive is not None:
            self._reporter.notice("--keepalive does nothing without a server.")
        # The settings go with each request, so that /set can take one back.
        llm = self.enter_context(LLM.of(model, replace(options, settings={}), self._reporter))
        # While this process holds a model, a server may have no room to load another.
        return OwnModel(llm, self._reporter, partial(self._served, may_load=False))

    def _on_host(self, host: Connection, model: str, options: ModelOptions) -> ChatModel:
        link = ServerLink(host, None, self._keep_alive)
        remote = ModelOnServer(link, model, None, options, self._reporter, self.open)
        if unmet := _unmet(remote, options):
            fix = "Go on without that, or start that server with it."
            raise LocalspecError(f"{_has(remote)} without {unmet}.", fix)
        return self._announced(remote)

    def _served(self, model: str, options: ModelOptions, *, may_load: bool) -> ChatModel | None:
        if not self._may_serve:
            return None
        named, say = resolve(model), self._reporter.notice
        for server, name in self._servers_with(named, may_load and _asks_nothing(options)):
            connection = Connection(server.url, server.key, self._reporter)
            link = ServerLink(connection, server, self._keep_alive)
            try:
                remote = ModelOnServer(
                    link, name, named.reference, options, self._reporter, self.open
                )
            except LocalspecError as error:
                say(f"Going on without the server. {error}")
                continue
            settings = ReplySettings(**remote.facts.advised | dict(options.settings))
            imposed = remote.offer.imposed
            if unmet := _unmet(remote, options):
                say(f"{_has(remote)} without {unmet}, so it is not used.")
            elif imposed and (settings.is_deterministic or "--lora" in imposed):
                flags = _both(imposed)
                say(f"{_has(remote)} with {flags}, which changes answers, so it is not used.")
            else:
                return self._announced(remote)
        return None

    def _servers_with(
        self, named: NamedModel, may_load: bool
    ) -> Iterator[tuple[RunningServer, str]]:
        """Yield each with its name for the model. Those that hold the model come first.

        Then come those that are there to load it: they were started with it, or with no model.
        """
        others = []
        for server in running_servers() if named.path else ():
            try:
                status = server.status()
            except LocalspecError as error:
                self._reporter.notice(error.cause)
                continue
            if names := [it.name for it in status.models if _is(named, it.reference)]:
                yield server, names[0]
            elif may_load:
                others.append((server, status.default))
        for server, default in others:
            for name in (it.name for it in Library().models if _is(named, it.reference)):
                if default in (None, name, name.partition("/")[2]):
                    yield server, name

    def _announced(self, remote: ModelOnServer) -> ChatModel:
        imposed = [*remote.offer.imposed, *(["--learn"] if remote.facts.learns else ())]
        how = f", loaded with {_both(imposed)}" if imposed else ""
        self._reporter.notice(f"Using {remote.offer.name} on the server at {remote.server}{how}.")
        return remote


def _is(named: NamedModel, reference: str) -> bool:
    """A name may bring settings, so it is not the same model as its file's path."""
    if Path(named.reference).is_absolute() and Path(reference).is_absolute():
        return os.path.realpath(reference) == named.identity
    return reference == named.reference


def _own_flags(options: ModelOptions) -> list[str]:
    """No server can do what these ask."""
    given = {"--lookup-corpus": options.corpus, "--recalibrate": options.recalibrate}
    return [flag for flag, is_given in given.items() if is_given]


def _unmet(remote: ModelOnServer, options: ModelOptions) -> str:
    return _both([*_own_flags(options), *remote.offer.unmet])


def _asks_nothing(options: ModelOptions) -> bool:
    """A server is not made to load a model that may then turn out not to suit."""
    config = options.config
    has_flags = config.given - {"fit", "images"} or not config.fit
    has_drafts = not options.drafts.is_auto or options.drafts.length is not None
    return not (has_flags or has_drafts or options.template or _own_flags(options))


def _has(remote: ModelOnServer) -> str:
    return f"The server at {remote.server} has {remote.offer.name}"


def _both(flags: list[str]) -> str:
    return " and ".join(flags)
