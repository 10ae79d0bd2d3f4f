"""The `localspec serve` command."""

import math
import os
import signal
import sys
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

from localspec.cli import options
from localspec.cli.commands.serving.background import logging_output, start_detached
from localspec.cli.commands.serving.settings import Config, settings_file
from localspec.cli.model_flags import ModelFlags, model_flags
from localspec.cli.running import command, print_result
from localspec.config import DEFAULT_CTX, KEY_VARIABLE
from localspec.errors import LocalspecError
from localspec.reporting import GIB, Reporter, counted
from localspec.runtime.interrupts import noted_signals

if TYPE_CHECKING:
    from localspec.server.models.pool import ModelPool

CTX_HELP = f"Hold N tokens in each slot. The default is what fits, up to {DEFAULT_CTX}."
CACHE_DISK = 10.0
CacheDisk = Annotated[
    float,
    Option(
        min=0,
        max=1e6,
        metavar="GB",
        help="Keep so much of long system messages and tools on disk. 0 keeps none.",
    ),
]
CacheConversations = Annotated[
    bool, Option("--cache-conversations", help="Keep whole conversations on disk too.")
]


@model_flags(ctx_help=CTX_HELP)
def serve(
    context: Context,
    model: Annotated[
        str | None,
        Argument(
            metavar="MODEL",
            help=f"{options.MODEL_HELP} Without one, the server starts empty.",
            autocompletion=options.model_names,
        ),
    ] = None,
    detach: Annotated[
        bool, Option("--detach", "-d", help="Go on in the background, once the server is ready.")
    ] = False,
    config: Config = None,
    background: Annotated[bool, Option("--background", hidden=True)] = False,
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
    cache_disk: CacheDisk = CACHE_DISK,
    cache_conversations: CacheConversations = False,
    learn: options.Learn = False,
    *,
    flags: ModelFlags,
    meter: options.Meter = True,
    yes: options.Yes = False,
    json: Annotated[bool, Option("--json", help="Print the address as one JSON object.")] = False,
    verbose: options.Verbose = False,
) -> None:
    """Serve models to coding agents, editors, and any OpenAI, Anthropic or Ollama client.

    A request may name any model that `localspec list` calls ready. MODEL loads at once, and
    answers one that names none. The sampling flags are for requests that do not say.

    \b
    Examples:
      localspec serve --detach
      localspec serve smollm2-1.7b --learn
      localspec serve qwen3-coder-30b-a3b --parallel 4 --ctx 65536
      LOCALSPEC_API_KEY="$KEY" localspec serve --host 0.0.0.0
    """
    if api_key and os.name == "posix":
        _hide_key(api_key)
    with command(yes=yes, verbose=verbose) as reporter:
        if detach and not background:
            raise Exit(start_detached(_without_key(sys.argv[1:]), api_key, reporter))
        from localspec.server.service import Service
        from localspec.server.transport.access import Access
        from localspec.server.transport.listener import Listener
        from localspec.ui.live.server_view import ServerView

        if context.default_map:
            reporter.notice(f"Using the settings in {settings_file(config)}.")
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
            cache_disk=gigabytes(cache_disk),
            keeps_conversations=cache_conversations,
            keep_seconds=unload_after,
            is_recorded=True,
        )
        with closing(Listener(host, port)) as listener, ServerView(meter=meter) as view:
            # None would ask for the last chat's model.
            _, chosen = flags.read(model or "", reporter, learn=learn)
            with (
                ExitStack() as last,
                service.open(model, chosen, listener, reporter, view) as pool,
            ):
                received = last.enter_context(noted_signals())
                _announce(pool, listener.url, reporter, as_json=json, is_background=background)
                if background:
                    last.enter_context(logging_output(f"Process {os.getpid()} has {listener.url}."))
                pool.work(lambda: bool(received))
        if signal.SIGINT in received:
            raise KeyboardInterrupt


def gigabytes(count: float) -> int:
    if math.isnan(count):  # It passes any range.
        raise LocalspecError("--cache-disk is not a number.", "Give gigabytes, such as 10.")
    return int(count * 1e9)


def _announce(
    pool: "ModelPool", url: str, reporter: Reporter, *, as_json: bool, is_background: bool
) -> None:
    record: dict[str, object] = {"url": url, "model": None, "context": None, "slots": 0}
    text = f"Serving at {url}. A model loads when a request names it."
    if default := pool.loader.default:
        context, slots = pool.loader.context(default), pool.load.slots
        record |= {"model": default.name, "context": context, "slots": slots}
        text = (
            f"Serving {default.name} at {url}, with {counted(slots, 'slot')} of {context:,} tokens."
        )
    print_result(record, text, as_json=as_json)
    if not (as_json or is_background):
        reporter.notice(
            f"Open it in a browser to chat. OpenAI clients take {url}/v1, and "
            "Anthropic and Ollama clients the address as it is."
        )


def _hide_key(key: str) -> None:
    """Any user can read a process's arguments, so begin again with the key in the environment."""
    if (words := _without_key(sys.orig_argv)) != sys.orig_argv:
        os.execve(sys.executable, [sys.executable, *words[1:]], os.environ | {KEY_VARIABLE: key})


def _without_key(arguments: list[str]) -> list[str]:
    words, given = list[str](), iter(arguments)
    for word in given:
        if word == "--api-key":
            next(given, None)
        elif not word.startswith("--api-key="):
            words.append(word)
    return words
