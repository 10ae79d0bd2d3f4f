"""One `localspec bench`, from its flags to its findings."""

import platform
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from localspec import __version__
from localspec.bench import sweeps
from localspec.bench.methods import Method, at_lengths, each_drafter
from localspec.bench.report import Conditions, Findings
from localspec.bench.runner import Runner
from localspec.bench.workload import Case, Workload
from localspec.config import LoadConfig
from localspec.drafters.request import DraftRequest
from localspec.engine.request import Request
from localspec.engine.sampling.params import Sampling
from localspec.errors import LocalspecError
from localspec.llm.pair import Pair
from localspec.models.resolve import obtain
from localspec.plan.headroom import added_bytes
from localspec.plan.load_plan import LoadPlan
from localspec.plan.prepare import prepare
from localspec.reporting import Reporter
from localspec.runtime import native

_USUAL_SECONDS, _MOST_ROUNDS = 120.0, 5
_TOO_LONG = "too long for the context"


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    request: DraftRequest
    config: LoadConfig
    workload: Workload
    sampling: Sampling
    max_tokens: int
    repeat: int | None = None
    """None means as many rounds as fit in the usual time."""
    sweep: str | None = None
    quants: Sequence[str] = ()
    concurrency: Sequence[int] = ()
    """`config` must have a slot for each client of the highest of these levels."""
    template: tuple[str, str] | None = None
    reasoning: str | None = None
    recalibrate: bool = False

    def run(self, model: str, reporter: Reporter) -> Findings:
        """Ctrl-C ends it early, and is raised again only if nothing was measured."""
        findings = Findings(skipped=dict(self.workload.skipped))
        try:
            plan, others = prepare(model, self.request, self.config, reporter), []
            if self.sweep == "quant":
                wanted = sweeps.other_quants(plan.target.reference, self.quants)
                others = [obtain(each, reporter).reference for each in wanted]
            seconds = _USUAL_SECONDS / (1 + len(others))
            self._measure(plan, seconds, findings, reporter)
            for other in others:
                plan = prepare(other, self.request, self.config, reporter)
                self._measure(plan, seconds, findings, reporter)
        except KeyboardInterrupt:
            if not findings.cases:
                raise
            findings.interrupted = True
        return findings

    def _measure(
        self, plan: LoadPlan, seconds: float, findings: Findings, reporter: Reporter
    ) -> None:
        methods = self._methods(plan, reporter)
        request = Request(sampling=self.sampling, max_tokens=self.max_tokens)
        with Pair(plan, reporter, recalibrate=self.recalibrate) as pair:
            runner = Runner(
                pair, methods, request, reporter, template=self.template, reasoning=self.reasoning
            )
            cases = self._fitting(self._cases(pair), runner, findings, pair.config.ctx)
            findings.conditions = findings.conditions or self._conditions(pair)
            findings.calibration_seconds += pair.calibration.profiling_seconds
            for method in runner.methods:
                findings.methods[method.name] = method
                findings.added_bytes[method.name] = added_bytes(plan, method.drafters)
            runner.warm_up()

            def run(label: str, rounds: range) -> None:
                with reporter.task(label) as advance:
                    case_results = runner.run(cases, rounds, advance)
                    if self.concurrency:
                        case_results = runner.run_concurrently(
                            cases, self.concurrency, rounds, advance
                        )
                    for measured in case_results:
                        findings.cases.append(measured)
                        findings.rounds = max(findings.rounds, measured.round + 1)
                        if self.sweep in (None, "quant") and not self.concurrency:
                            runner.remember(measured)

            started = time.monotonic()
            run(f"Measuring {pair.target.name}", range(self.repeat or 1))
            affordable = min(_MOST_ROUNDS, int(seconds / max(time.monotonic() - started, 1)))
            if self.repeat is None and affordable > 1:
                run("Repeating", range(1, affordable))

    def _methods(self, plan: LoadPlan, reporter: Reporter) -> list[Method]:
        if self.sweep is None and not self.concurrency:
            return each_drafter(plan, reporter)
        lengths = sweeps.LENGTHS if self.sweep == "length" else [sweeps.FIXED_LENGTH]
        return at_lengths(plan.drafters, () if self.concurrency else lengths)

    def _cases(self, pair: Pair) -> list[Case]:
        cases = self.workload.cases
        match self.sweep:
            case "context":
                room = pair.config.ctx - self.max_tokens
                return list(sweeps.by_context(cases, pair.vocabulary, room))
            case "system":
                return list(sweeps.by_system_prompt(cases))
            case "template":
                return list(sweeps.by_template(cases))
            case "temperature":
                return list(sweeps.by_temperature(cases))
            case "quant":
                return [replace(case, category=pair.target.name) for case in cases]
        return list(cases)

    def _fitting(
        self, cases: list[Case], runner: Runner, findings: Findings, context: int
    ) -> list[Case]:
        fitting = [case for case in cases if runner.fits(case)]
        if not fitting:
            raise LocalspecError(
                f"No prompt fits a context of {context:,} tokens with {self.max_tokens:,} for "
                "each reply.",
                "Raise --ctx, lower --max-tokens, or use shorter prompts.",
            )
        if left_out := len(cases) - len(fitting):
            findings.skipped[_TOO_LONG] = findings.skipped.get(_TOO_LONG, 0) + left_out
        return fitting

    def _conditions(self, pair: Pair) -> Conditions:
        return Conditions(
            model=pair.target.name,
            backend=pair.backend,
            system=f"{platform.system()} {platform.machine()}",
            version=__version__,
            llama_cpp_python=native.VERSION,
            workload=self.workload.name,
            sweep=self.sweep,
            context=pair.config.ctx,
            kv_type=pair.config.kv_type,
            max_tokens=self.max_tokens,
            temperature=self.sampling.temperature,
            seed=self.sampling.seed or 0,
        )
