"""One way to run a model: the target, its drafters and every setting that takes memory."""

import os
import shlex
import subprocess
from dataclasses import dataclass, replace
from typing import Self

from localspec.errors import LocalspecError
from localspec.models.pairing import MAX_DIFFERING_SHARE, match_vocabularies
from localspec.models.shape import Shape
from localspec.plan.candidate import Candidate, find_candidate
from localspec.plan.drafting import AUTO, LOOKUP, MTP, NONE, auto_drafts, split_choices
from localspec.plan.heads import find_head
from localspec.plan.settings import DEFAULT_CONTEXT, DEFAULT_KV_TYPE, Wish
from localspec.reporting import Reporter
from localspec.runtime.layout import Placement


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

    @classmethod
    def wished(cls, target: Candidate, drafts: list[Candidate], wish: Wish) -> Self:
        # The engine loads no draft that it could not use.
        usable = [each for each in drafts if each.head_kind or not target.shape.recurrent]
        gpu_layers = -1 if wish.gpu_layers is None else wish.gpu_layers
        cpu_experts = min(wish.cpu_experts or 0, target.shape.layers if target.shape.experts else 0)
        return cls(
            target=target,
            choices=wish.drafts,
            drafts=tuple(usable) if wish.draft_tokens != 0 else (),
            context=min(wish.context or DEFAULT_CONTEXT, target.shape.context),
            kv_type=wish.kv_type or DEFAULT_KV_TYPE,
            placement=Placement(gpu_layers, cpu_experts),
            draft_tokens=wish.draft_tokens,
        )

    @property
    def lookup(self) -> bool:
        wanted = {AUTO, LOOKUP} & split_choices(self.choices)[0] and self.draft_tokens != 0
        return bool(wanted) and not self.target.shape.recurrent

    @property
    def drafters(self) -> tuple[str, ...]:
        """By the names that the engine gives them."""
        return (*(draft.name for draft in self.drafts), *[LOOKUP] * self.lookup)

    @property
    def draft(self) -> str:
        """The main drafter, as a --draft value."""
        return self.drafts[0].reference if self.drafts else LOOKUP if self.lookup else NONE

    @property
    def head_kind(self) -> str | None:
        return next((draft.head_kind for draft in self.drafts if draft.head_kind), None)

    @property
    def identity(self) -> tuple[object, ...]:
        return self.target.reference, self.drafters, self.context, self.kv_type, self.placement

    def with_lookup_alone(self) -> Self:
        choices = (AUTO if self.target.shape.recurrent else LOOKUP,)
        return replace(self, choices=choices, drafts=()) if self.drafts else self

    @property
    def command(self) -> str | None:
        """None if this version cannot run it."""
        if self.head_kind:
            return None
        words = ["localspec", "chat", self.target.reference]
        for choice in self.choices if self.choices != (AUTO,) else ():
            words += ["--draft", choice]
        for flag, value, usual in (
            ("--draft-tokens", self.draft_tokens, None),
            ("--ctx", self.context, min(DEFAULT_CONTEXT, self.target.shape.context)),
            ("--kv-type", self.kv_type, DEFAULT_KV_TYPE),
            ("--gpu-layers", self.placement.gpu_layers, -1),
            ("--cpu-experts", self.placement.cpu_experts, 0),
        ):
            words += [flag, str(value)] if value != usual else []
        return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def warn_of_short_training(name: str, shape: Shape, wish: Wish, reporter: Reporter) -> None:
    if (wish.context or 0) > shape.context:
        reporter.notice(
            f"{name} was trained for {shape.context:,} tokens, so that is the context, not "
            f"{wish.context:,}."
        )


def preview_setup(target: Candidate, wish: Wish, reporter: Reporter) -> Setup:
    """What `wish` would load, found without downloading any draft."""
    methods, named = split_choices(wish.drafts)
    drafts = [
        find_head(target, choice) or check_draft(target, find_candidate(choice, reporter))
        for choice in [*named, *[MTP] * (MTP in methods)]
    ]
    for reference in auto_drafts(target.reference, target.shape) if AUTO in methods else ():
        try:
            drafts.insert(0, check_draft(target, find_candidate(reference, reporter)))
            break
        except LocalspecError as error:
            reporter.notice(f"Planning without the draft {reference}. {error}")
    return Setup.wished(target, list({each.reference: each for each in drafts}.values()), wish)


def check_draft(target: Candidate, draft: Candidate) -> Candidate:
    """Without both headers, only the sizes of the vocabularies can be compared."""
    refusal = f"{draft.name} cannot draft for {target.name}"
    ours, theirs = target.shape.vocabulary, draft.shape.vocabulary
    if target.gguf and draft.gguf:
        match_vocabularies(target.gguf, draft.gguf)
    elif abs(ours - theirs) > MAX_DIFFERING_SHARE * ours:
        raise LocalspecError(
            f"{refusal}: its tokenizer has {theirs:,} tokens, and the target's {ours:,}.",
            "`localspec drafts` lists those that can.",
        )
    if draft.shape.recurrent:
        raise LocalspecError(
            f"{refusal}: it has recurrent state, which this version cannot roll back.",
            "Choose another draft, or use --draft lookup.",
        )
    return draft
