"""`chat -p`: one question from the command line or a pipe, and one reply."""

import sys

from localspec.chat.session import ChatSession
from localspec.cli.running import print_json
from localspec.errors import LocalspecError
from localspec.store.text import MAX_TEXT_BYTES, decode_text
from localspec.ui.live.reply_view import ReplyView
from localspec.ui.terminal.keys import watching_keys


def read_question(prompt: str | None) -> str:
    """Piped text comes first, so that the instruction follows its material."""
    piped = ""
    if sys.stdin is not None and not sys.stdin.isatty():
        piped = decode_text(sys.stdin.buffer.read(MAX_TEXT_BYTES + 1), "Standard input")
    parts = [part for part in (piped.lstrip("\n").rstrip(), prompt or "") if part.strip()]
    if not parts:
        raise LocalspecError("The prompt is empty.", "Give -p TEXT, or pipe some text in.")
    return "\n\n".join(parts)


def give_one_reply(session: ChatSession, view: ReplyView, question: str, *, as_json: bool) -> None:
    with watching_keys(view.toggle_tint) as cancelled:
        finished = view.show(session.send(question, cancelled))
    if finished.reason == "interrupted":
        raise KeyboardInterrupt
    if not as_json:
        return
    turn, statistics = session.conversation.turns[-1], finished.statistics
    print_json(
        {
            "text": turn.answer,
            "reasoning": turn.reasoning,
            "tokens": finished.tokens,
            "finish_reason": finished.reason,
            "prompt_tokens": statistics.prompt_tokens,
            "tokens_per_second": statistics.tokens_per_second,
            "time_to_first_token": statistics.time_to_first_token,
            "seconds": statistics.seconds,
            "steps": statistics.steps,
            "drafted": statistics.drafted,
            "accepted": statistics.accepted,
            "backend": session.pair.backend,
            "seed": finished.seed,
            "calibration_seconds": session.pair.calibration.profiling_seconds,
        }
    )
