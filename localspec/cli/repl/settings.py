"""The commands that change the model, or how it answers."""

import re

from rich.table import Table

from localspec.chat.chat import Chat
from localspec.chat.settings import DEFAULT, NAMES, setting_name
from localspec.cli.options import draft_names
from localspec.cli.repl.command import Command, split, unquote
from localspec.drafters.request import NONE
from localspec.errors import LocalspecError
from localspec.models.names import Library
from localspec.pipeline.efforts import LEVELS
from localspec.reporting import counted
from localspec.ui.live.reply_view import ReplyView
from localspec.ui.live.summary import statistics_table
from localspec.ui.terminal.console import plain
from localspec.ui.terminal.reporter import TerminalReporter

# Ollama writes "/set parameter top_k 20".
_SETTING = re.compile(r"(?:parameters?(?:\s+|\Z))?([^\s=]*)[\s=]*(.*)", re.DOTALL | re.IGNORECASE)
_SHORTEST_CONTEXT = 32


class SettingCommands:
    def __init__(self, chat: Chat, view: ReplyView, reporter: TerminalReporter) -> None:
        self._chat, self._view, self._reporter, self._say = chat, view, reporter, reporter.notice
        self.commands = {
            "/set": Command(
                self._set,
                "[NAME VALUE]",
                "Show the settings, or change one",
                lambda: (*NAMES, "ctx"),
            ),
            "/system": Command(
                self._system, "[TEXT|off]", "Show, set or remove the system message"
            ),
            "/reasoning": Command(
                self._reasoning,
                "[LEVEL]",
                "on, off, default, or minimal to max",
                lambda: ("on", "off", DEFAULT, *LEVELS),
            ),
            "/model": Command(
                self._model, "[MODEL]", "Go on with another model", _models_here, opens_files=True
            ),
            "/draft": Command(
                self._draft,
                "[METHOD...] [N]",
                "auto, off, lookup, mtp or MODEL; N fixes the length",
                lambda: draft_names(""),
                opens_files=True,
            ),
            "/stats": Command(self._stats, "", "Show speed, acceptance and the context's use"),
            "/tint": Command(self._tint, "", "Colour accepted tokens by drafter, or stop"),
        }

    def describe_model(self) -> str:
        pair = self._chat.pair
        has = f"{pair.config.ctx:,} tokens of context{' and vision' * bool(pair.projector)}"
        return f"{pair.target.name}, with {has}. {self._drafting()}"

    def _set(self, text: str) -> None:
        found = _SETTING.fullmatch(text)
        assert found is not None
        match found[1].lower(), found[2]:
            case "", _:
                self._show(*NAMES, "ctx")
            case "system", value:
                self._system(value)
            case "think" | "nothink" as switch, level:
                self._reasoning(level or ("on" if switch == "think" else "off"))
            case "ctx" | "num_ctx", value:
                self._resize(value)
            case name, value:
                if value:
                    self._chat.change(self._chat.settings.changed(setting_name(name), split(value)))
                self._show(setting_name(name))

    def _show(self, *names: str) -> None:
        settings, pair, table = self._chat.settings, self._chat.pair, Table.grid(padding=(0, 2))
        values = vars(settings.request_for(pair.target).sampling) | {"ctx": pair.config.ctx}
        for name in names:
            chosen = getattr(settings, name, values.get(name))
            value = " ".join(map(repr, settings.stop)) or None if name == "stop" else chosen
            shown = values.get(name) if value is None else value
            note = f"({DEFAULT})" if value is None and shown is not None else ""
            table.add_row(
                name, plain(DEFAULT if shown is None else str(shown), "bold"), plain(note, "dim")
            )
        self._reporter.console.print(table)

    def _resize(self, value: str) -> None:
        if value:
            digits = value.replace(",", "")
            if not re.fullmatch("[0-9]{1,9}", digits) or int(digits) < _SHORTEST_CONTEXT:
                fix = f"Give a number of tokens, from {_SHORTEST_CONTEXT}."
                raise LocalspecError(f'"{value}" is no value for ctx.', fix)
            self._chat.resize(int(digits))
        self._show("ctx")

    def _system(self, text: str) -> None:
        conversation = self._chat.conversation
        if text:
            conversation.system = None if text.lower() == "off" else text
            self._chat.save()
        self._say(f"System message: {conversation.system or 'none of your own.'}")

    def _reasoning(self, level: str) -> None:
        if level:
            self._chat.change(self._chat.settings.changed("reasoning", [level]))
        self._say(f"Reasoning: {self._chat.settings.reasoning or 'as the template has it'}.")

    def _model(self, name: str) -> None:
        if name:
            self._chat.switch_model(unquote(name))
            self._chat.remember_pair()
            self._chat.session.recall_saved_chats()
        self._say(self.describe_model())
        if not name and (models := _models_here()):
            self._say(f"On this machine: {', '.join(models)}")

    def _draft(self, text: str) -> None:
        pair = self._chat.pair
        if words := [NONE if word.lower() == "off" else word for word in split(text)]:
            length = int(words.pop()) if re.fullmatch("[0-9]{1,9}", words[-1]) else None
            if length is not None and length > pair.max_draft_tokens:
                raise LocalspecError(
                    f"This chat can verify up to {pair.max_draft_tokens} draft tokens a step.",
                    "For more, start it with --draft-tokens.",
                )
            pair.switch(words, length)
            self._chat.remember_pair()
            self._chat.save()
        self._say(self._drafting())

    def _drafting(self) -> str:
        pair = self._chat.pair
        if not pair.drafter_names:
            return "Drafting is off."
        length = f", {pair.drafters.length} tokens a step" if pair.drafters.length else ""
        return f"Drafting with {' and '.join(pair.drafter_names)}{length}."

    def _stats(self, _: str) -> None:
        chat, pair = self._chat, self._chat.pair
        self._say(f"{pair.target.name} on {pair.backend}. {self._drafting()}")
        if chat.session.statistics:
            self._reporter.console.print(statistics_table(chat.session.statistics))
        used, forgotten = len(chat.session.next_prompt()), chat.conversation.forgotten
        dropped = f", with the oldest {counted(forgotten, 'turn')} dropped" * bool(forgotten)
        self._say(f"Context: about {used:,} of {pair.config.ctx:,} tokens{dropped}.")

    def _tint(self, _: str) -> None:
        self._view.toggle_tint()
        self._say(f"Tint is {'on' if self._view.tinted else 'off'}.")


def _models_here() -> list[str]:
    return [model.name for model in Library().models if model.path and model.path.exists()]
