"""What the tests of the interactive chat share."""

from localspec.chat.library import listed_chats

SHORT = ("--max-tokens", 12, "--seed", 1)
PASTE = "\x1b[200~{}\x1b[201~"


def latest_messages():
    """Return the texts of the chat that was saved last."""
    return texts_of(next(listed_chats()).chat.conversation)


def texts_of(conversation):
    system = [] if conversation.system is None else [conversation.system]
    return system + [text for turn in conversation.turns for text in (turn.question, turn.answer)]
