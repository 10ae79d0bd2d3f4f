"""What `chat` and a server say to each other: a request, the engine's events, a model's facts."""

from typing import TYPE_CHECKING, Any, Literal, Self, get_args

import msgspec

from localspec.engine.events import Queued, RequestEvent
from localspec.llm.jobs import LoadedModel
from localspec.messages.conversation import Message
from localspec.messages.images import MARK, Image
from localspec.models.presets import advised_settings

if TYPE_CHECKING:  # It loads llama.cpp.
    from localspec.llm.llm import LLM

MODEL_ROUTE, PROMPT_ROUTE, REPLY_ROUTE = "/native/model", "/native/prompt", "/native/reply"
KEEP_ALIVE = "\n"
_KINDS = {kind.__name__: kind for kind in get_args(RequestEvent) if kind is not Queued}
_ENCODER = msgspec.json.Encoder(enc_hook=lambda number: number.item())  # NumPy's numbers


class ModelFacts(msgspec.Struct, frozen=True, kw_only=True):
    """A chat knows this much of its model, wherever that is loaded."""

    loaded: LoadedModel
    draft_length: int | None
    reads_images: bool
    system: str | None
    """This and the advised settings come with the model, and not from a server's flags."""
    advised: dict[str, Any]
    learns: bool = False

    @classmethod
    def of(cls, llm: "LLM") -> Self:
        pair = llm.pair
        return cls(
            loaded=llm.model,
            draft_length=pair.drafters.length,
            reads_images=pair.projector is not None,
            system=pair.target.preset.system,
            advised=advised_settings(pair.target),
            learns=llm.learner is not None,
        )


class ModelOffer(msgspec.Struct, frozen=True, kw_only=True):
    """A server answers so when it is asked for a model with certain flags. No path is in it."""

    name: str
    facts: ModelFacts
    unmet: list[str]
    """These flags were asked for, and the model was loaded otherwise."""
    imposed: list[str]
    """These were not asked for, and change the model's answers."""
    reasoning_warning: str | None


class SentMessage(msgspec.Struct, omit_defaults=True):
    """An image's mark holds only within one process, so the images go apart, before the text."""

    role: Literal["system", "user", "assistant"]
    content: str
    reasoning: str = ""
    images: list[bytes] = []

    @classmethod
    def of(cls, message: Message) -> Self:
        assert message.role != "tool"
        images = [image.data for image in message.images]
        return cls(message.role, MARK.sub("", message.content), message.reasoning, images)

    def read(self) -> Message:
        images = tuple(Image.read(data, "An image") for data in self.images)
        text = "".join(image.mark for image in images) + self.content
        return Message(self.role, text, self.reasoning, images=images)


def event_line(event: RequestEvent) -> str:
    return _ENCODER.encode({type(event).__name__: event}).decode() + "\n"


def read_event(record: object) -> RequestEvent:
    match list(record.items()) if isinstance(record, dict) else None:
        case [(name, fields)] if name in _KINDS:
            return msgspec.convert(fields, _KINDS[name])  # type: ignore[no-any-return]
    raise msgspec.ValidationError("It is no event.")
