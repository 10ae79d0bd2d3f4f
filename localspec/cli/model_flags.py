"""The flags of every command that loads a model, made from the records that they fill."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, get_origin

import typer

from localspec.cli.options import Draft
from localspec.config import LoadConfig, described
from localspec.reporting import Reporter
from localspec.runtime.layout import MAX_DRAFT_TOKENS
from localspec.sampling import SETTING_NAMES, ReplySettings, Settings, checked

if TYPE_CHECKING:
    from localspec.llm.options import ModelOptions

_Command = Callable[..., None]
_NEVER_PLANNED = ("parallel", "fit")  # Any other setting is None until the user gives it.
_METAVARS = {int: "N", float: "X"}


@dataclass(frozen=True)
class ModelFlags:
    config: LoadConfig
    settings: Settings
    chat_template: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Use this Jinja template in place of the model's."),
    ] = None
    draft: Draft = None
    draft_tokens: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=MAX_DRAFT_TOKENS,
            metavar="N",
            help="Fix the draft length at N. By default it is chosen at each step.",
        ),
    ] = None
    lookup_corpus: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH", help="Let lookup draft from this folder or file. Repeat for several."
        ),
    ] = None
    recalibrate: Annotated[
        bool, typer.Option("--recalibrate", help="Measure costs and acceptance afresh.")
    ] = False

    def read(
        self, model: str | None, reporter: Reporter, *, learn: bool = False
    ) -> tuple[str, "ModelOptions"]:
        """Check the values and read the files. Without a MODEL, take the last or ask for one."""
        from localspec.llm.lookup_texts import read_corpus
        from localspec.llm.options import ModelOptions
        from localspec.pipeline.request import TemplateFile
        from localspec.plan.default_pair import choose_pair

        settings = checked(self.settings)
        template = TemplateFile.read(self.chat_template) if self.chat_template else None
        corpus = read_corpus(self.lookup_corpus or (), reporter)
        model, drafts = choose_pair(model, self.draft, self.draft_tokens, self.config, reporter)
        options = ModelOptions(
            config=self.config,
            drafts=drafts,
            settings=settings,
            template=template,
            corpus=corpus,
            recalibrate=self.recalibrate,
        )
        if not learn:
            return model, options
        from localspec.train.learning.learner import with_learning

        return model, with_learning(options)


def model_flags(*omitted: str, ctx_help: str | None = None) -> Callable[[_Command], _Command]:
    """Give a command these flags in place of its `flags`, but for any that it declares itself."""

    def decorate(command: _Command) -> _Command:
        own = dict(inspect.signature(command).parameters)
        flags = [flag for flag in _all_flags(ctx_help) if flag.name not in (*omitted, *own)]

        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            given = {flag.name: arguments.pop(flag.name) for flag in flags}
            given = {name: it for name, it in given.items() if it not in (None, [])}
            settings = {name: given.pop(name) for name in SETTING_NAMES if name in given}
            load = {name: given.pop(name) for name in described(LoadConfig) if name in given}
            if "rpc" in load:
                load["rpc"] = ",".join(load["rpc"])
            command(
                flags=ModelFlags(LoadConfig().with_flags(**load), settings, **given), **arguments
            )

        parameters, at = list(own.values()), list(own).index("flags")
        parameters[at : at + 1] = flags
        # Typer reads the signature and the annotations.
        with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_flags

    return decorate


def _all_flags(ctx_help: str | None) -> Iterator[inspect.Parameter]:
    def flag(name: str, annotation: object, default: object = None) -> inspect.Parameter:
        kind = inspect.Parameter.KEYWORD_ONLY
        return inspect.Parameter(name, kind, default=default, annotation=annotation)

    for name, (kind, meta) in described(ReplySettings).items():
        yield flag(name, _option(kind, meta))
    yield from (flag(it.name, it.type, it.default) for it in fields(ModelFlags)[2:])
    for name, (kind, meta) in described(LoadConfig).items():
        default = getattr(LoadConfig, name) if name in _NEVER_PLANNED else None
        yield flag(name, _option(kind, meta, ctx_help if name == "ctx" else None), default)


def _option(kind: Any, meta: Any, description: str | None = None) -> object:
    extra = meta.extra or {}
    option = typer.Option(
        *extra.get("names", ()),
        min=meta.ge,
        max=meta.le,
        metavar="|".join(meta.examples or ()) or _METAVARS.get(kind),
        parser=functools.partial(_matching, meta) if meta.pattern else None,
        case_sensitive=False,
        hidden=extra.get("hidden", False),
        help=description or meta.description,
    )
    repeats = get_origin(kind) is tuple or extra.get("repeats")
    return Annotated[(list[str] if repeats else kind) | None, option]


def _matching(meta: Any, text: str) -> str:
    if not (tidy := "".join(text.lower().split())) or not re.match(meta.pattern, tidy):
        raise typer.BadParameter(f"{text!r} is not of the form {' or '.join(meta.examples)}.")
    return tidy
