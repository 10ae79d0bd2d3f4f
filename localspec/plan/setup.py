"""One way to run a model: the target, its drafters and every setting that takes memory."""

from dataclasses import dataclass, replace
from typing import Self

from localspec.errors import LocalspecError
from localspec.models.checked import MTP
from localspec.models.local import LocalModel
from localspec.models.shape import Shape
from localspec.plan.candidate import Candidate
from localspec.plan.draft_choice import auto_drafts, best_mtp_head, find_draft
from localspec.plan.drafting import AUTO, LOOKUP, NONE, Drafting, DraftModel, split_choices
from localspec.plan.heads import inner_head, read_head
from localspec.plan.settings import DEFAULT_CONTEXT, DEFAULT_KV_TYPE, Wish
from localspec.reporting import Reporter, shell_command
from localspec.runtime.layout import Placement

# Of recurrent state. Each lets one more guess be taken back for nothing.
_SNAPSHOTS = (7, 3, 1, 0)
_FEWEST_FOR_A_MODEL = 3  # Without them a head or a model would not be worth its memory.


@dataclass(frozen=True)
class Setup:
    target: Candidate
    choices: tuple[str, ...]
    """The --draft values."""
    drafts: tuple[Candidate, ...]
    context: int
    kv_type: str
    placement: Placement
    draft_tokens: int | None
    snapshots: int | None = None
    """None leaves it to the planner."""
    slots: int = 1

    @classmethod
    def wished(cls, target: Candidate, drafts: list[Candidate], wish: Wish) -> Self:
        gpu_layers = -1 if wish.gpu_layers is None else wish.gpu_layers
        cpu_experts = min(wish.cpu_experts or 0, target.shape.layers if target.shape.experts else 0)
        return cls(
            target=target,
            choices=wish.drafts,
            drafts=tuple(drafts) if wish.draft_tokens != 0 else (),
            context=min(wish.context or DEFAULT_CONTEXT, target.shape.context),
            kv_type=wish.kv_type or DEFAULT_KV_TYPE,
            placement=Placement(gpu_layers, cpu_experts),
            draft_tokens=wish.draft_tokens,
            slots=wish.slots,
        )

    @property
    def lookup(self) -> bool:
        return bool({AUTO, LOOKUP} & split_choices(self.choices)[0]) and self.draft_tokens != 0

    @property
    def drafters(self) -> tuple[str, ...]:
        """By the names that the engine gives them."""
        return (*(draft.name for draft in self.drafts), *[LOOKUP] * self.lookup)

    @property
    def draft(self) -> str:
        """The main drafter, as a --draft value."""
        return self.drafts[0].reference if self.drafts else LOOKUP if self.lookup else NONE

    @property
    def snapshot_options(self) -> list[int]:
        """The most first."""
        state = self.target.shape.recurrent
        if self.snapshots is not None or not (state and state.snapshots and self.drafters):
            return [self.snapshots or 0]
        most = min(self.draft_tokens or _SNAPSHOTS[0], _SNAPSHOTS[0])
        fewest = _FEWEST_FOR_A_MODEL if self.drafts else 0
        return [most, *(count for count in _SNAPSHOTS if fewest <= count < most)]

    @property
    def identity(self) -> tuple[object, ...]:
        return self.target.reference, self.drafters, self.context, self.kv_type, self.placement

    def with_lookup_alone(self) -> Self:
        return replace(self, choices=(LOOKUP,), drafts=()) if self.drafts else self

    @property
    def command(self) -> str:
        words = ["localspec", "chat" if self.slots == 1 else "serve", self.target.reference]
        usual_context = min(DEFAULT_CONTEXT, self.target.shape.context)
        for choice in self.choices if self.choices != (AUTO,) else ():
            words += ["--draft", choice]
        for flag, value, usual in (
            ("--draft-tokens", self.draft_tokens, None),
            ("--ctx", self.context, usual_context if self.slots == 1 else None),
            ("--kv-type", self.kv_type, DEFAULT_KV_TYPE),
            ("--gpu-layers", self.placement.gpu_layers, -1),
            ("--cpu-experts", self.placement.cpu_experts, 0),
            ("--parallel", self.slots, 1),
        ):
            words += [flag, str(value)] if value != usual else []
        return shell_command(words)


def warn_of_short_training(name: str, shape: Shape, wish: Wish, reporter: Reporter) -> None:
    if (wish.context or 0) > shape.context:
        reporter.notice(
            f"{name} was trained for {shape.context:,} tokens, so that is the context, not "
            f"{wish.context:,}."
        )


def preview_setup(target: Candidate, wish: Wish, reporter: Reporter) -> Setup:
    """What `wish` would load, found without downloading any draft."""
    methods, named = split_choices(wish.drafts)
    mtp = [best_mtp_head(target)] if MTP in methods else []
    drafts = [find_draft(target, each, reporter) for each in (*mtp, *named)]
    for reference in auto_drafts(target) if AUTO in methods else ():
        try:
            drafts.insert(0, find_draft(target, reference, reporter))
            break
        except LocalspecError as error:
            reporter.notice(f"Planning without the draft {reference}. {error}")
    return Setup.wished(target, list({each.reference: each for each in drafts}.values()), wish)


def setup_of(target: LocalModel, drafting: Drafting, wish: Wish) -> Setup:
    """Of files that are here."""
    read = Candidate.read(target)
    return Setup.wished(read, [_candidate(draft, read) for draft in drafting.models], wish)


def _candidate(draft: DraftModel, target: Candidate) -> Candidate:
    if draft.head is None:
        return Candidate.read(draft.model)
    return inner_head(target) if draft.is_inside else read_head(draft.model, target)
