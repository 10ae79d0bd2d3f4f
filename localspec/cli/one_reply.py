"""`chat -p`: one question from the command line or a pipe, and one reply."""

import sys

from localspec.chat.attachments import too_large
from localspec.chat.chat import Chat
from localspec.cli.running import print_json
from localspec.errors import LocalspecError
from localspec.pipeline.length import most_bytes
from localspec.store.text import MAX_TEXT_BYTES, decode_text
from localspec.ui.live.reply_view import ReplyView
from localspec.ui.terminal.keys import watching_keys

_MOST_BYTES_A_CHARACTER = 4  # in UTF-32


def read_question(prompt: str, context: int, *, may_be_empty: bool) -> str:
    """Piped text comes first, so that the instruction follows its material."""
    piped = ""
    if sys.stdin is not None and not sys.stdin.isatty():
        most = min(MAX_TEXT_BYTES, _MOST_BYTES_A_CHARACTER * most_bytes(context))
        if len(data := sys.stdin.buffer.read(most + 1)) > most:
            raise too_large("Standard input", context)
        piped = decode_text(data, "Standard input")
    parts = [part for part in (piped.lstrip("\n").rstrip(), prompt) if part.strip()]
    if not (parts or may_be_empty):
        raise LocalspecError("The prompt is empty.", "Give -p TEXT, or pipe some text in.")
    return "\n\n".join(parts)


def give_one_reply(chat: Chat, view: ReplyView, question: str, *, as_json: bool) -> None:
    chat.live_model()
    with watching_keys(view.toggle_tint) as cancelled:
        finished = view.show(chat.loaded, chat.send(question, cancelled))
    if finished.reason == "interrupted":
        raise KeyboardInterrupt
    if not as_json:
        return
    turn, statistics = chat.conversation.turns[-1], finished.statistics
    print_json(
        {
            "text": turn.answer,
            "reasoning": turn.reasoning,
            "tokens": finished.tokens,
            "finish_reason": finished.reason,
            "limit": finished.limit,
            "context": chat.loaded.context,
            "chat": chat.autosave.name,
            "prompt_tokens": statistics.prompt_tokens,
            "tokens_per_second": statistics.tokens_per_second,
            "time_to_first_token": statistics.time_to_first_token,
            "seconds": statistics.seconds,
            "steps": statistics.steps,
            "drafted": statistics.drafted,
            "accepted": statistics.accepted,
            "backend": chat.loaded.backend,
            "server": chat.model.server,
            "seed": finished.seed,
            "calibration_seconds": chat.model.calibration_seconds,
        }
    )
