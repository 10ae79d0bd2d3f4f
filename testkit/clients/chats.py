"""What the tests of the interactive chat share."""

from localspec.chat.library import listed_chats

SHORT = ("--max-tokens", 12, "--seed", 1)
PASTE = "\x1b[200~{}\x1b[201~"


def latest_messages():
    """Return the texts of the chat that was saved last."""
    return [message.content for message in next(listed_chats()).chat.conversation.messages()]
