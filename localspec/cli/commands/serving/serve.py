"""The `localspec serve` command."""

import os
import signal
import sys
from contextlib import ExitStack, closing
from typing import Annotated

from typer import Option

from localspec.cli import options
from localspec.cli.model_flags import ModelFlags, model_flags
from localspec.cli.running import command, print_result
from localspec.config import DEFAULT_CTX, KEY_VARIABLE
from localspec.reporting import GIB, counted
from localspec.runtime.interrupts import noted_signals

CTX_HELP = f"Hold N tokens in each slot. The default is what fits, up to {DEFAULT_CTX}."


@model_flags(ctx_help=CTX_HELP)
def serve(
    model: options.OptionalModel = None,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Listen here. Beyond loopback, set LOCALSPEC_API_KEY.")
    ] = "127.0.0.1",
    port: options.Port = 8080,
    api_key: Annotated[
        str | None,
        Option(
            metavar="KEY",
            envvar=KEY_VARIABLE,
            help="Require this key. Prefer the variable, which no list of processes shows.",
        ),
    ] = None,
    no_api_key: Annotated[
        bool, Option("--no-api-key", help="Let anyone who can reach --host use the model.")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Answer to this host name too. Repeat for several."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(metavar="ORIGIN", help="Let pages of this origin call. Repeat for several."),
    ] = None,
    also: Annotated[
        list[str] | None,
        Option(
            metavar="MODEL",
            help="Offer this model beside the installed ones. Repeat for several.",
        ),
    ] = None,
    fallback: Annotated[
        bool, Option("--fallback", help="Let MODEL answer a request that names no model here.")
    ] = False,
    unload_after: Annotated[
        int | None,
        Option(
            min=0,
            max=10**9,
            metavar="SECONDS",
            help="Unload a model after so long unused. The default is 600, and never for MODEL.",
        ),
    ] = None,
    max_queue: Annotated[
        int, Option(min=0, metavar="N", help="Let up to N requests wait for a slot.")
    ] = 64,
    cache_ram: Annotated[
        float | None,
        Option(
            min=0,
            max=1e6,
            metavar="GB",
            help="Limit the prompt cache. The default is half of the free RAM, up to 8.",
        ),
    ] = None,
    *,
    flags: ModelFlags,
    meter: options.Meter = True,
    yes: options.Yes = False,
    json: Annotated[bool, Option("--json", help="Print the address as one JSON object.")] = False,
    verbose: options.Verbose = False,
) -> None:
    """Serve models to coding agents, editors, and any OpenAI, Anthropic or Ollama client.

    A request may name any model that `localspec list` calls ready. MODEL answers one that names
    none. The sampling flags are for requests that do not say.

    \b
    Examples:
      localspec serve smollm2-1.7b
      localspec serve qwen3-coder-30b-a3b --parallel 4 --ctx 65536
      LOCALSPEC_API_KEY="$KEY" localspec serve --host 0.0.0.0
    """
    if api_key and os.name == "posix":
        _hide_key(api_key)
    with command(yes=yes, verbose=verbose) as reporter:
        from localspec.server.service import Service
        from localspec.server.transport.access import Access
        from localspec.server.transport.listener import Listener
        from localspec.ui.live.server_view import ServerView

        origins = [origin.rstrip("/") for origin in allow_origin or ()]
        access = Access(
            host=host, api_key=api_key, is_open=no_api_key, hosts=allow_host or (), origins=origins
        )
        service = Service(
            access=access,
            also=also or (),
            falls_back=fallback,
            max_queue=max_queue,
            cache_ram=int(cache_ram * GIB) if cache_ram is not None and cache_ram >= 0 else None,
            keep_seconds=unload_after,
            is_recorded=True,
        )
        with closing(Listener(host, port)) as listener, ServerView(meter=meter) as view:
            model, chosen = flags.read(model, reporter)
            with (
                ExitStack() as last,
                service.open(model, chosen, listener, reporter, view) as pool,
            ):
                received = last.enter_context(noted_signals())
                default, url, parallel = pool.loader.default, listener.url, pool.load.slots
                name, context = default.name, pool.loader.context(default)
                record = {"url": url, "model": name, "context": context, "slots": parallel}
                slots = f"{counted(parallel, 'slot')} of {context:,} tokens"
                print_result(record, f"Serving {name} at {url}, with {slots}.", as_json=json)
                if not json:
                    reporter.notice(
                        f"Open it in a browser to chat. OpenAI clients take {url}/v1, and "
                        "Anthropic and Ollama clients the address as it is."
                    )
                pool.work(lambda: bool(received))
        if signal.SIGINT in received:
            raise KeyboardInterrupt


def _hide_key(key: str) -> None:
    """Any user can read a process's arguments, so begin again with the key in the environment."""
    words, given = list[str](), iter(sys.orig_argv)
    for word in given:
        if word == "--api-key":
            next(given, None)
        elif not word.startswith("--api-key="):
            words.append(word)
    if words != sys.orig_argv:
        os.execve(sys.executable, [sys.executable, *words[1:]], os.environ | {KEY_VARIABLE: key})
