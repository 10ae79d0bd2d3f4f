"""A target and its drafters, loaded in llama.cpp and joined to an engine for each slot."""

import atexit
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, count
from typing import NamedTuple, Self

from localspec.drafters.kinds.lookup import LOOKUP, LookupDrafter
from localspec.drafters.request import DraftPlan, DraftRequest
from localspec.drafters.spec import BuiltDrafter, DrafterSpec
from localspec.engine.batch_scheduler import BatchScheduler
from localspec.engine.events import Statistics
from localspec.engine.loop import Engine
from localspec.engine.spec_decode.adaptive import AdaptivePolicy
from localspec.engine.spec_decode.drafter import NeuralDrafter
from localspec.engine.spec_decode.model_free import GRAMMAR
from localspec.engine.spec_decode.policy import DraftPolicy, FixedPolicy
from localspec.engine.spec_decode.reproducible import ReproduciblePolicy
from localspec.errors import LocalspecError
from localspec.llm.caches.model_cache import ModelCache
from localspec.llm.calibration import CalibrationStore
from localspec.llm.expert_timing import faster_placement
from localspec.llm.loader import (
    DraftLoader,
    load_context,
    load_projector,
    load_weights,
    start_threads,
)
from localspec.llm.lookup_texts import LookupTexts
from localspec.plan.load_plan import LoadPlan
from localspec.plan.prepare import drafters_for_loaded
from localspec.reporting import Reporter, counted
from localspec.runtime.context import Context, Slot
from localspec.runtime.layout import outputs_for
from localspec.runtime.model import Model
from localspec.store.stamps import Stamp

_Drafters = dict[str, list[BuiltDrafter]]  # by the key of its spec, and then by slot


class PreloadedHead(NamedTuple):
    spec: DrafterSpec
    weights: Model
    resources: ExitStack
    """This frees the weights, unless `Pair.use` has taken them over."""


class Pair:
    """Use it as a context manager: leaving it saves what was measured and frees the models."""

    def __init__(
        self,
        plan: LoadPlan,
        reporter: Reporter,
        texts: LookupTexts | None = None,
        *,
        recalibrate: bool = False,
    ) -> None:
        plan, is_new = faster_placement(plan, reporter, afresh=recalibrate)
        if is_new and plan.config.expert_cpu_share:
            # Rounding then depends on what is cached, so the first timing gets a cache of its own.
            with Pair(plan, reporter, recalibrate=recalibrate):
                recalibrate = False
        self.plan, self.config, self.target = plan, plan.config, plan.target.files
        self.calibration = CalibrationStore(plan, reporter, start_afresh=recalibrate)
        self.drafters, self.lookup_texts = DraftPlan(), texts or LookupTexts()
        self.learned: DrafterSpec | None = None
        """For the owner's requests, this head drafts in place of the specs of `drafters`."""
        self.drafter_names: tuple[str, ...] = ()
        self._reporter, self._target_resources = reporter, ExitStack()
        self._loaded: _Drafters = {}
        self._draft_resources: dict[str, ExitStack] = {}
        self._stamps = {LOOKUP: Stamp()}  # of each loaded drafter's files
        with ExitStack() as on_failure:
            on_failure.push(self)
            self._pool = start_threads(plan.machine.threads, self._target_resources)
            self.context = load_context(
                plan, plan.target, reporter, self._target_resources, self._pool
            )
            self.vocabulary, self.slots = self.context.model.vocabulary, self.context.slots
            self.projector = load_projector(plan, self.context, reporter, self._target_resources)
            self.engines = [Engine(slot, self.vocabulary, FixedPolicy()) for slot in self.slots]
            self.engine = self.engines[0]
            self.use(plan.drafters)
            on_failure.pop_all()
        atexit.register(self.__exit__)  # Metal aborts at exit over weights that are still loaded.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        atexit.unregister(self.__exit__)
        self.calibration.save()
        self._unload(list(self._loaded))
        self._target_resources.close()

    @property
    def backend(self) -> str:
        if used := self.context.model.devices:
            return " + ".join(device.label for device in used)
        return f"CPU, {counted(self.plan.machine.threads, 'thread')}"

    @property
    def max_draft_tokens(self) -> int:
        return outputs_for(self.plan.drafters.length) - 1

    @property
    def neural_drafters(self) -> list[NeuralDrafter]:
        """These are the first slot's."""
        return [built[0].drafter for built in self._loaded.values()]

    def add_corpus(self, texts: Sequence[str]) -> None:
        if texts and LOOKUP not in self.drafter_names:
            self._reporter.notice("--lookup-corpus does nothing without --draft lookup or auto.")
        if texts and not len(self.lookup_texts.corpus):
            self.lookup_texts.add_texts(texts, self.vocabulary, self._reporter)

    def note_reply(self, statistics: Statistics) -> None:
        is_adaptive = self.drafters.length is None
        self.calibration.note_reply(statistics, self.drafter_names if is_adaptive else ())

    def switch(self, values: Sequence[str], length: int | None) -> None:
        """Take other --draft values. Without any, only the draft length changes."""
        request = DraftRequest.parse(values, length) if values else None
        self.use(
            drafters_for_loaded(
                self.plan, self.drafters.with_length(length), request, self._reporter
            )
        )

    def use(
        self,
        drafters: DraftPlan,
        learned: PreloadedHead | None = None,
        reporter: Reporter | None = None,
    ) -> None:
        """The target and its cache stay. A drafter that fails to load is left out.

        The `learned` head takes the place of the plan's models and heads, unless it fails.
        """
        # The old drafters go first, because the plan has no room for both. Until the new ones are
        # ready, no policy may point at the old, in case loading is interrupted.
        self.drafters, self.learned = DraftPlan(), None
        self._set_policies(self.drafters, {})
        for head in (learned, None) if learned else (None,):
            wanted = replace(drafters, specs=(head.spec,)) if head else drafters
            kept = {it.key for it in wanted.active_specs if it.stamp == self._stamps.get(it.key)}
            self._unload(self._loaded.keys() - kept)
            if loaded := self._load(wanted, reporter, head):
                break
        failed = [spec for spec in wanted.active_specs if spec.key not in loaded]
        self.drafters, self.learned = drafters.without(failed), head.spec if head else None
        self._set_policies(wanted, loaded)
        self.calibration.save()

    def preload(self, head: DrafterSpec, resources: ExitStack) -> PreloadedHead:
        """Any thread may read a head's weights for `use`, while replies go on."""
        weights = load_weights(self.plan, head.info, Reporter(), resources, with_head=True)
        return PreloadedHead(head, weights, resources)

    def prepare_engine(self, slot: int, *, for_owner: bool) -> None:
        """A learned head's speed would give its owner's text away, so others go without."""
        engine, policies = self.engines[slot], self._owners if for_owner else self._others
        engine.policy, engine.reproducible = policies[slot]
        engine.on_reply = self.lookup_texts.history.add if LOOKUP in self.drafter_names else None

    def second_context(self, plan: LoadPlan) -> Context:
        """Make a context for plain decoding on the target's weights. The caller closes it."""
        weights = self.context.model
        layout = plan.layout(plan.target, can_branch=False, together=bool(weights.window))
        context = Context(weights, layout, plan.machine.threads)
        self._pool.attach(context.handle)
        return context

    def policies(self, drafters: DraftPlan) -> tuple[list[DraftPolicy], tuple[str, ...]]:
        """Return a policy for each slot, and the names of drafters that stay until `use`.

        These do not search earlier replies, so that a repeated prompt can be timed afresh.
        """
        return self._policies(drafters, self._load(drafters), with_history=False)

    def batch_scheduler(self, policy: DraftPolicy) -> BatchScheduler:
        """It serves the sequences whose policies were made together with this one."""
        return BatchScheduler(self.context.decode, self.slots[0], policy)

    def rewind_drafts(self, length: int) -> None:
        """Cut the caches of all drafters, between requests."""
        for built in chain.from_iterable(self._loaded.values()):
            built.cache.rewind(length)

    def caches(self, slot: int) -> list[ModelCache]:
        """Return the target's cache, with its heads, and then each draft model's."""
        built = {f"{key} {self._stamps[key].text}": it[slot] for key, it in self._loaded.items()}
        heads = {key: it.cache for key, it in built.items() if it.drafter.reads_states}
        projector = self.plan.projector if self.projector else None
        target = f"{self.plan.weights_stamp}, {[*heads]}, {projector and projector.stamp.text}"
        machine = self.calibration.machine
        drafts = [
            ModelCache(it.cache, key, machine, own_text=it.own_text)
            for key, it in built.items()
            if isinstance(it.cache, Slot)
        ]
        return [ModelCache(self.slots[slot], target, machine, [*heads.values()]), *drafts]

    def _set_policies(self, drafters: DraftPlan, loaded: _Drafters) -> None:
        self._owners, self.drafter_names = self._with_reproducible(drafters, loaded)
        self._others = self._with_reproducible(drafters, {})[0] if self.learned else self._owners
        self.scheduler = self.batch_scheduler(self._owners[0][0])
        for slot in range(len(self.slots)):
            self.prepare_engine(slot, for_owner=True)

    def _with_reproducible(
        self, drafters: DraftPlan, loaded: _Drafters
    ) -> tuple[list[tuple[DraftPolicy, DraftPolicy | None]], tuple[str, ...]]:
        """Return each slot's two policies for its `Engine`, and the drafters' names."""
        policies, names = self._policies(drafters, loaded, with_history=True)
        if self.context.model.is_invariant:
            return [(policy, None) for policy in policies], names
        costs, length, table = policies[0].costs, drafters.length, None
        if costs and length is None:
            first = {key: built[0].drafter for key, built in loaded.items()}
            table = self.calibration.cost_table(costs, first)

        def reproducible(slot: int) -> DraftPolicy:
            if not (costs and (table or length)):
                return ReproduciblePolicy()
            lookup, models = self._of_slot(drafters, loaded, slot, with_history=True)
            return ReproduciblePolicy(length, lookup, models, costs, table)

        return [(policy, reproducible(slot)) for slot, policy in enumerate(policies)], names

    def _policies(
        self, drafters: DraftPlan, loaded: _Drafters, *, with_history: bool
    ) -> tuple[list[DraftPolicy], tuple[str, ...]]:
        keys = {built[0].drafter.name: key for key, built in loaded.items()}
        keys |= {LOOKUP: LOOKUP} if drafters.is_on and drafters.lookup else {}
        if not keys:
            return [FixedPolicy() for _ in self.slots], ()
        store, policies = self.calibration, list[DraftPolicy]()
        costs = store.cost_model(self.target, self.slots[0], as_drafter=False)
        for slot in range(len(self.slots)):
            lookup, models = self._of_slot(drafters, loaded, slot, with_history=with_history)
            if drafters.length is None:
                stats = {
                    name: store.drafter_stats(key, self._stamps[key], slot)
                    for name, key in keys.items()
                }
                policies.append(AdaptivePolicy(costs, lookup, models, stats))
            else:
                policies.append(FixedPolicy(drafters.length, lookup, models, costs))
        return policies, tuple(keys)

    def _of_slot(
        self, drafters: DraftPlan, loaded: _Drafters, slot: int, *, with_history: bool
    ) -> tuple[LookupDrafter | None, list[NeuralDrafter]]:
        lookup = self.lookup_texts.drafter(with_history=with_history) if drafters.lookup else None
        return lookup, [built[slot].drafter for built in loaded.values()]

    def _load(
        self,
        drafters: DraftPlan,
        reporter: Reporter | None = None,
        preloaded: PreloadedHead | None = None,
    ) -> _Drafters:
        specs, reporter = drafters.active_specs, reporter or self._reporter
        for spec in (spec for spec in specs if spec.key not in self._loaded):
            taken = {LOOKUP, GRAMMAR, *(built[0].drafter.name for built in self._loaded.values())}
            names = chain([spec.name], (f"{spec.name} ({number})" for number in count(2)))
            name, store = next(each for each in names if each not in taken), self.calibration
            head = preloaded if preloaded and preloaded.spec is spec else None
            try:
                with head.resources.pop_all() if head else ExitStack() as resources:
                    weights = head.weights if head else None
                    host = DraftLoader(
                        self.plan, self.context, store, reporter, resources, self._pool, weights
                    )
                    self._loaded[spec.key] = spec.build(name, host)
                    self._draft_resources[spec.key] = resources.pop_all()
                    self._stamps[spec.key] = spec.stamp
            except LocalspecError as error:
                reporter.notice(f"Going on without the draft {spec.name}. {error}")
        return {spec.key: self._loaded[spec.key] for spec in specs if spec.key in self._loaded}

    def _unload(self, keys: Iterable[str]) -> None:
        for key in keys:
            del self._loaded[key]
            self._draft_resources.pop(key).close()
