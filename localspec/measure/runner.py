"""Running prompts through a loaded pair, with the methods interleaved."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from localspec.engine.decoder import shared_prefix
from localspec.engine.events import Finished, Step
from localspec.engine.loop import Engine
from localspec.engine.request import Request
from localspec.engine.sampling.sampler import Sampler
from localspec.errors import LocalspecError, PromptTooLongError
from localspec.llm.pair import Pair
from localspec.measure.concurrency import run_together
from localspec.measure.measurements import CaseResult, MethodResult
from localspec.measure.methods import PLAIN, Method
from localspec.measure.other_servers import OtherServers, compared_with
from localspec.measure.timing import Prefill, Progress, Stopwatch, pauses_of
from localspec.messages.case import Case
from localspec.messages.conversation import Message
from localspec.pipeline.output import as_message
from localspec.pipeline.prompt import Prompt, PromptBuilder, open_prompts
from localspec.reporting import Advance, Reporter, counted

TOO_LONG = "too long for the context"
_WARM_UP = "Name a few rivers."
_WARM_UP_TOKENS = 6
_PROMPT_TOKEN_WORK = 0.3  # of a reply's token. It only shapes the progress bar.


class Runner:
    def __init__(
        self,
        pair: Pair,
        methods: Sequence[Method],
        request: Request,
        reporter: Reporter,
        *,
        template: tuple[str, str] | None = None,
        reasoning: str | None = None,
        servers: OtherServers | None = None,
    ) -> None:
        self._pair, self._reasoning, self._servers = pair, reasoning, servers
        prompts, stop = open_prompts(pair.target, pair.vocabulary, template, reasoning, reporter)
        self._prompts: dict[str | None, PromptBuilder] = {None: prompts}  # by a case's template
        self._request = replace(request, stop=stop)
        self._limit = request.max_tokens or pair.config.ctx
        self._prefills, self._clock = list(map(Prefill, pair.slots)), Stopwatch()
        self.refusal: LocalspecError | None = None
        self.methods: list[Method] = []
        """A method whose drafter did not load is left out."""
        self.drafters: dict[str, tuple[str, ...]] = {}
        self._engines: dict[str, list[Engine]] = {}  # for each slot
        for method in methods:
            policies, names = pair.policies(method.drafters)
            if names or method is PLAIN:
                self.methods.append(method)
                self.drafters[method.name] = names
                self._engines[method.name] = [
                    Engine(slot, pair.vocabulary, policy, self._clock)
                    for slot, policy in zip(pair.slots, policies, strict=True)
                ]
        self._schedulers = {
            name: pair.batch_scheduler(each[0].policy) for name, each in self._engines.items()
        }
        self._order = deque([*self._engines, *(servers.methods if servers else ())])

    def why_unfit(self, case: Case) -> str | None:
        """The context must hold all of its turns, each with a reply of the full length."""
        try:
            tokens = self._prompt_tokens(case) + len(case.turns) * self._limit
        except PromptTooLongError:
            return TOO_LONG
        except LocalspecError as error:
            self.refusal = error
            return "refused by the chat template"
        return None if tokens <= self._pair.context.capacity else TOO_LONG

    def warm_up(self) -> None:
        prompt = self._prompts[None].build([Message("user", _WARM_UP)])
        request = replace(self._request, max_tokens=_WARM_UP_TOKENS)
        for engine, *_ in self._engines.values():
            for _ in engine.generate(prompt.tokens[: self._pair.context.capacity - 1], request):
                pass

    def run(self, cases: Sequence[Case], rounds: range, advance: Advance) -> Iterator[CaseResult]:
        """Each round has a seed of its own."""
        reply_tokens = len(self._order) * self._limit
        works = [
            _PROMPT_TOKEN_WORK * self._prompt_tokens(case) + len(case.turns) * reply_tokens
            for case in cases
        ]
        progress = Progress(advance, sum(works) * len(rounds))
        for round_number in rounds:
            for case, work in zip(cases, works, strict=True):
                progress.begin(work)
                yield from self._converse(case, round_number, progress)

    def run_concurrently(
        self, cases: Sequence[Case], levels: Sequence[int], rounds: range, advance: Advance
    ) -> Iterator[CaseResult]:
        """Answer first turns in groups. The last group of a level is filled up from the start."""
        groups = [
            [cases[number % len(cases)] for number in range(at, at + level)]
            for level in levels
            for at in range(0, len(cases), level)
        ]
        work = len(self._engines) * self._limit
        progress = Progress(advance, work * sum(map(len, groups)) * len(rounds))
        for round_number in rounds:
            for number, group in enumerate(groups):
                progress.begin(work * len(group))
                replies = self._answer_group(group, round_number, progress)
                category = counted(len(group), "client")
                for case, own in zip(group, replies, strict=True):
                    read = own[PLAIN.name].statistics.prompt_tokens - 1
                    yield CaseResult(
                        category, case.number, 1, round_number, own, len(group), number, read
                    )

    def remember(self, measured: CaseResult) -> None:
        """Store the speeds for `fit`. The policies have already learned from each step."""
        plain = measured.replies[PLAIN.name].statistics.tokens_per_second
        for method in self.methods:
            if method.drafters.length is None:
                statistics = measured.replies[method.name].statistics
                self._pair.calibration.note_reply(statistics, self.drafters[method.name], plain)

    def _answer_group(
        self, cases: Sequence[Case], round_number: int, progress: Progress
    ) -> list[dict[str, MethodResult]]:
        prompts = [
            self._prompt(case, [*case.history, Message("user", case.turns[0])]).tokens
            for case in cases
        ]
        requests = [self._request_for(case, round_number) for case in cases]
        for slot in self._pair.slots[len(cases) :]:
            slot.rewind(0)
        times = [
            prefill.read(prompt[:-1], 0, lambda _: progress.add(0))
            for prefill, prompt in zip(self._prefills, prompts, strict=False)
        ]
        self._order.rotate()
        replies = [dict[str, MethodResult]() for _ in cases]
        for name in self._order:
            self._pair.rewind_drafts(0)
            seqs = list(map(Engine.begin, self._engines[name], prompts, requests))
            margins = self._pair.slots if name == PLAIN.name else ()
            written = run_together(seqs, self._schedulers[name], margins, progress.add)
            for own, reply, prefill in zip(replies, written, times, strict=True):
                own[name] = replace(
                    reply, prefill_seconds=prefill * bool(reply.statistics.cached_tokens)
                )
        return replies

    def _converse(self, case: Case, round_number: int, progress: Progress) -> Iterator[CaseResult]:
        """Every method sees the same history, which is made of the plain replies."""
        request = self._request_for(case, round_number)
        messages, earlier = list(case.history), list[int]()
        for turn, question in enumerate(case.turns, 1):
            messages.append(Message("user", question))
            prompt = self._prompt(case, messages)
            if len(prompt.tokens) >= self._pair.context.capacity:
                return  # A reply grew when it was tokenised again.
            known = shared_prefix(earlier, prompt.tokens[:-1])
            prefill = self._prefills[0].read(
                prompt.tokens[:-1], known, lambda count: progress.add(_PROMPT_TOKEN_WORK * count)
            )
            self._order.rotate()
            replies = {}
            for name in self._order:
                if name in self._engines:
                    self._pair.slots[0].rewind(len(prompt.tokens) - 1)
                    self._pair.rewind_drafts(known)
                    replies[name] = self._answer(name, prompt.tokens, request, prefill, progress)
                elif self._servers:
                    replies |= self._servers.answer(name, messages, request, self._count, turn)
                    progress.add(self._limit)
            messages.append(as_message(replies[PLAIN.name].text, prompt.text))
            for name in replies.keys() - self._engines.keys():
                replies[name] = compared_with(replies[name], messages[-1])
            read = len(prompt.tokens) - 1 - known
            yield CaseResult(
                case.category, case.number, turn, round_number, replies, prefill_tokens=read
            )
            earlier = [*prompt.tokens, *replies[PLAIN.name].tokens]

    def _answer(
        self,
        name: str,
        prompt: list[int],
        request: Request,
        prefill: float,
        progress: Progress,
    ) -> MethodResult:
        sampler = Sampler(request.sampling, self._pair.vocabulary.suppressed)
        steps, margins, text = [], list[float](), ""
        for event in self._engines[name][0].generate(prompt, request):
            paused = self._clock()
            if isinstance(event, Step | Finished):
                text += "".join(piece.text for piece in event.pieces)
            if isinstance(event, Step):
                steps.append(replace(event, pieces=()))
                if name == PLAIN.name:
                    logits = self._pair.slots[0].logits[0]
                    margins.append(sampler.margin(logits, len(prompt) + len(margins)))
                progress.add(event.tokens)
            self._clock.set_back(paused)
        assert isinstance(event, Finished)
        # If a checkpoint failed, the engine prefilled the prompt again.
        prefill = prefill if event.statistics.cached_tokens else 0.0
        pauses = pauses_of(self._engines[name][0].policy)
        return MethodResult(
            event.tokens, text, event.statistics, tuple(steps), prefill, tuple(margins), pauses
        )

    def _count(self, text: str) -> int:
        return len(self._pair.vocabulary.tokenize(text, parse_control=False))

    def _request_for(self, case: Case, round_number: int) -> Request:
        request, sampling = self._request, self._request.sampling
        sampling = replace(sampling, seed=(sampling.seed or 0) + round_number)
        if case.temperature is not None:
            sampling = replace(sampling, temperature=case.temperature)
        return replace(request, sampling=sampling, stop=request.stop + case.stop)

    def _prompt_tokens(self, case: Case) -> int:
        messages = list(case.history)
        for question in case.turns:
            messages += [Message("user", question), Message("assistant", ".")]
        return len(self._prompt(case, messages[:-1]).tokens)

    def _prompt(self, case: Case, messages: Sequence[Message]) -> Prompt:
        if case.template is not None and case.template not in self._prompts:
            pair, template = self._pair, (case.template, case.category)
            opened = open_prompts(pair.target, pair.vocabulary, template, None, Reporter())
            self._prompts[case.template] = opened[0]
        context = self._pair.context.capacity
        return self._prompts[case.template].build(messages, self._reasoning, context=context)
