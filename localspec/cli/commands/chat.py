"""The `localspec chat` command."""

import os
import re
import sys
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

from localspec.cli import options
from localspec.cli.model_flags import ModelFlags, model_flags
from localspec.cli.reply_format import ReplyFormat, SchemaFile, read_schema
from localspec.cli.running import command
from localspec.config import KEY_VARIABLE, Preset

_RESUME = ("--resume", "-r")
_THINK = {"": "on", "true": "on", "false": "off"}
_IMAGE_NAME = re.compile(r"(?<!\S)\S+\.(?:png|jpe?g|webp)\b", re.IGNORECASE)


class ChatCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """--resume may come without a name, which Typer cannot express. -c N is llama.cpp's."""
        flags = args[: args.index("--")] if "--" in args else args
        rest, is_run = args[len(flags) :], ctx.info_name == "run"
        args = [*(flags := [_from_ollama(word, is_run=is_run) for word in flags]), *rest]
        for word, following in pairwise(flags):
            if word == "-c" and re.fullmatch(r"\d+k?", following, re.IGNORECASE):
                fix = f"For a context, give --ctx N. To ask about {following}, give it to -p."
                raise typer.BadParameter(f"it continues the last chat. {fix}", param_hint="-c")
        for at, (word, following) in enumerate(pairwise([*flags, "-"])):
            if word in _RESUME and following.startswith("-"):
                return super().parse_args(ctx, [*args[: at + 1], "", *args[at + 1 :]])
        return super().parse_args(ctx, args)


def _from_ollama(word: str, *, is_run: bool) -> str:
    """Ollama's --think takes a level only after "=", and its --verbose shows a reply's figures."""
    name, _, level = word.partition("=")
    if name == "--think":
        return f"--reasoning={_THINK.get(level.lower(), level)}"
    return "--stats" if is_run and word == "--verbose" else word


@model_flags("parallel")
def chat(
    model: options.OptionalModel = None,
    question: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[QUESTION]", help="Give one reply, as -p does.", show_default=False
        ),
    ] = None,
    prompt: Annotated[
        str | None,
        Option("--prompt", "-p", metavar="TEXT", help="Give one reply, to piped input and TEXT."),
    ] = None,
    file: Annotated[
        list[str] | None,
        Option(
            "--file",
            "-f",
            metavar="PATH",
            help="Attach a file, folder or image. Repeat for several.",
        ),
    ] = None,
    go_on: Annotated[bool, Option("--continue", "-c", help="Reopen the latest chat.")] = False,
    resume: Annotated[
        str | None,
        Option(*_RESUME, metavar="[NAME]", help="Reopen this chat, or choose among the latest."),
    ] = None,
    save: Annotated[
        bool | None,
        Option(
            help="Keep the chat and what is typed. The default is to, except in a script.",
            show_default=False,
        ),
    ] = None,
    learn: options.Learn = False,
    system: options.System = None,
    schema_file: SchemaFile = None,
    reply_format: ReplyFormat = None,
    host: Annotated[
        str | None,
        Option(
            metavar="ADDRESS",
            help=f"Use the server at this NAME[:PORT] or URL. Its key goes in {KEY_VARIABLE}.",
        ),
    ] = None,
    no_server: Annotated[
        bool, Option("--no-server", help="Load the model here, even if a server has it.")
    ] = False,
    keepalive: Annotated[
        str | None,
        Option(metavar="TIME", help="Have the server keep the model loaded so long, such as 30m."),
    ] = None,
    *,
    flags: ModelFlags,
    meter: options.Meter = True,
    tint: Annotated[bool, Option("--tint", help="Colour accepted tokens by drafter.")] = False,
    stats: Annotated[
        bool,
        Option(
            "--stats", help="Show a table of figures after each reply, as `run --verbose` does."
        ),
    ] = False,
    hidethinking: Annotated[
        bool, Option("--hidethinking", help="Do not show the model's reasoning.")
    ] = False,
    nowordwrap: Annotated[
        bool, Option("--nowordwrap", help="Show only the answer, without Markdown or wrapping.")
    ] = False,
    yes: options.Yes = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Chat with a model, speculatively, under a live meter.

    Sampling follows the model's own advice where no flag is given. If one of your servers has the
    model, the chat uses that server.

    \b
    Examples:
      localspec chat smollm2-1.7b
      localspec chat --continue
      localspec chat qwen3:8b "What does this do?" --file app.py
      localspec chat qwen3:8b --host desktop.local
      localspec chat ./target.gguf --draft ./small.gguf --draft lookup
      cat app.py | localspec chat -p "Add type hints." > typed.txt
    """
    words = [*(question or ()), *([] if prompt is None else [prompt])]
    if model and len(model.split()) > 1 and not _could_be_a_file(model):  # MODEL was left out.
        model, words = None, [model, *words]
    at_keyboard = sys.stdin is not None and sys.stdin.isatty()
    interactive, reopens = at_keyboard and not words, go_on or resume is not None
    if json and interactive:
        raise typer.BadParameter("it describes one reply, so add -p TEXT.", param_hint="--json")
    if go_on and resume is not None:
        raise typer.BadParameter("give it or --resume, not both.", param_hint="--continue")
    if no_server and host is not None:
        raise typer.BadParameter("give it or --host, not both.", param_hint="--no-server")
    if learn and save is False:
        raise typer.BadParameter("it keeps replies, so leave out --no-save.", param_hint="--learn")
    if learn and host is not None:
        fix = "a server learns only from its own machine, so leave out --host."
        raise typer.BadParameter(fix, param_hint="--learn")
    with (
        command(yes=yes, verbose=verbose, needs_runtime=host is None) as reporter,
        ExitStack() as resources,
    ):
        from localspec.chat.attachments import read_attachments, turn_of
        from localspec.chat.chat import Chat
        from localspec.chat.opener import ModelOpener
        from localspec.cli.one_reply import give_one_reply, read_question
        from localspec.cli.resume import chat_to_reopen, pair_of
        from localspec.messages.saved_chat import read_chat
        from localspec.models.names import resolve
        from localspec.pipeline.length import check_size
        from localspec.ui.live.reply_view import ReplyView
        from localspec.ui.terminal.keys import bracket_pastes

        schema = read_schema(schema_file, reply_format)
        opener = ModelOpener(reporter, host=host, may_serve=not no_server, keep_alive=keepalive)
        path = chat_to_reopen(resume, reporter) if reopens else None
        if saved := path and read_chat(path, notice=reporter.notice):
            flags = replace(flags, settings={**saved.setup.settings, **flags.settings})
            if model is None and host is not None:
                model = saved.setup.model
            elif model is None:
                model, its_drafts = pair_of(saved.setup, reporter)
                flags = replace(flags, draft=flags.draft or its_drafts)
        model, chosen = flags.read(model if host is None else model or "", reporter, learn=learn)

        # What cannot fit even the longest context is refused before any model is fetched.
        preset = resolve(model).preset if host is None else Preset()
        longest = chosen.config.with_preset(preset).ctx
        attachments = [
            it for name in file or () for it in read_attachments(name, longest, reporter)
        ]
        typed = (
            "" if interactive else read_question(" ".join(words), longest, may_be_empty=bool(file))
        )
        check_size([(first := turn_of(typed, attachments)).question], longest)
        if not first.images and (name := _image_named_in(words)):
            reporter.notice(f"The model sees only the name {name}. --file attaches an image.")
        has_images = saved and any(turn.images for turn in saved.conversation.turns)
        config = replace(chosen.config, use="chat" if interactive or has_images else "script")
        if first.images and config.images == "auto":
            config = config.with_flags(images="on")

        if interactive:
            bracket_pastes(on=True)
            resources.callback(bracket_pastes, on=False)
        opened = resources.enter_context(opener).open(model, replace(chosen, config=config))
        saves = at_keyboard or sys.stdout.isatty() or reopens if save is None else save
        chat = Chat(
            opened,
            chosen.settings,
            reporter,
            saves=saves,
            leaves_traces=save is not False,
            learns=learn,
        )
        resources.enter_context(chat).remember_pair()
        chat.session.schema = schema
        chat.attach(attachments)
        if path and saved:
            chat.reopen(path, saved, system=system)
        elif system is not None:
            chat.conversation.system = system
        view = ReplyView(
            meter=meter,
            tinted=tint,
            text=not json,
            raw=nowordwrap,
            reasoning=not hidethinking,
            statistics=stats,
        )
        if interactive:
            from localspec.cli.repl.loop import Repl

            Repl(chat, view, reporter).run()
        else:
            give_one_reply(chat, view, typed, as_json=json)


def _image_named_in(words: list[str]) -> str | None:
    """Ollama would attach it. Here an argument's text never opens a file."""
    return next(filter(os.path.isfile, _IMAGE_NAME.findall(" ".join(words))), None)


def _could_be_a_file(text: str) -> bool:
    """Only a file's name has spaces, so any other such text is a question."""
    from localspec.models.gguf.filenames import is_gguf_name
    from localspec.models.names import Library
    from localspec.models.reference import PATH_START

    if PATH_START.match(text) or is_gguf_name(text.strip()) or os.path.lexists(text):
        return True
    return any(model.name.lower() == text.strip().lower() for model in Library().models)
