"""The servers of --against, as methods of a benchmark. One that fails does not end the run."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING

from localspec.engine.request import Request
from localspec.errors import LocalspecError
from localspec.measure.measurements import MethodResult
from localspec.measure.methods import MethodInfo
from localspec.messages.conversation import Message
from localspec.reporting import Reporter
from localspec.sampling import Sampling

if TYPE_CHECKING:
    from localspec.measure.openai_client import OpenAiClient

_MOST_FAILURES = 3  # in a row
_WARM_UP = Request(sampling=Sampling(temperature=0, seed=0), max_tokens=4)


class OtherServers(ExitStack):
    def __init__(
        self, on_skip: Callable[[str], None], reasoning: str | None, reporter: Reporter
    ) -> None:
        super().__init__()
        self._on_skip, self._reasoning, self._reporter = on_skip, reasoning, reporter
        self._clients: dict[str, OpenAiClient] = {}
        self._failures = Counter[str]()

    @property
    def methods(self) -> dict[str, MethodInfo]:
        return {name: MethodInfo(name, server=it.model) for name, it in self._clients.items()}

    def add(self, address: str, wanted: str | None, ours: str) -> None:
        """Have the server answer once, so that it fails now or has its model loaded."""
        from localspec.measure.openai_client import OpenAiClient  # slow to import

        client = self.enter_context(closing(OpenAiClient(address, self._reasoning)))
        client.choose_model(wanted, ours)
        with self._reporter.task(f"Waiting for {client.model} at {client.place}"):
            client.answer([Message("user", "Hello.")], _WARM_UP, len)
        is_taken = client.name in self._clients
        name = f"{client.name} {len(self._clients) + 1}" if is_taken else client.name
        self._clients[name] = client
        self._reporter.notice(f"The prompts also go to {client.model} at {client.place}.")

    def answer(
        self,
        name: str,
        messages: Sequence[Message],
        request: Request,
        count: Callable[[str], int],
        turn: int,
    ) -> dict[str, MethodResult]:
        """Return the server's reply under its name, or nothing if it fails."""
        if self._failures[name] < _MOST_FAILURES:
            try:
                reply = self._clients[name].answer(
                    messages, request, count, is_first_turn=turn == 1
                )
            except LocalspecError as error:
                self._failures[name] += 1
                is_last = self._failures[name] == _MOST_FAILURES
                ending = f" Going on without {name}." if is_last else ""
                self._reporter.notice(error.cause + ending)
            else:
                self._failures[name] = 0
                return {name: reply}
        self._on_skip(f"not answered by {name}")
        return {}


def compared_with(reply: MethodResult, plain: Message) -> MethodResult:
    """Servers differ in the space that they leave around reasoning, so space does not count."""
    ours, theirs = ("".join((it.reasoning + it.content).split()) for it in (plain, reply.message))
    return replace(reply, has_plain_text=ours == theirs)
