"""Whether a loaded model is what a chat's flags ask for."""

from collections.abc import Iterator

from msgspec import field

from localspec.config import LoadConfig, described
from localspec.drafters.kinds.lookup import LOOKUP
from localspec.drafters.kinds.mtp import MtpSpec
from localspec.drafters.request import AUTO, NONE, DraftRequest
from localspec.llm.llm import LLM
from localspec.llm.remote.wire import ModelFacts, ModelOffer
from localspec.models.gguf.head_kinds import MTP
from localspec.sampling import ReasoningLevel
from localspec.server.dialects.options import Body
from localspec.server.dialects.parsing import Json

_FLAGS = {"lora": "that --lora", "learn": "--learn"}


class OfferBody(Body, kw_only=True):
    """Its values are only compared with the model's, so none leads to a file or is run."""

    needs = "chat model"

    load: Json = field(default_factory=dict)
    drafts: list[str] | None = None
    draft_tokens: int | None = None
    template_source: str | None = None
    reasoning: ReasoningLevel | None = None

    def answer(self, name: str, llm: LLM) -> ModelOffer:
        return ModelOffer(
            name=name,
            facts=ModelFacts.of(llm),
            unmet=list(self._unmet(llm)),
            imposed=list(self._imposed(llm)),
            reasoning_warning=llm.reasoning_warning(self.reasoning),
        )

    def _unmet(self, llm: LLM) -> Iterator[str]:
        for name, value in self.load.items():
            if not _is_loaded_with(llm, name, value):
                yield _FLAGS.get(name, f"--{name.replace('_', '-')} {value}")
        if not _drafts_as(llm, drafts := DraftRequest.parse(self.drafts, self.draft_tokens)):
            yield " ".join(drafts.flags(spell_out_auto=False))
        if self.template_source not in (None, llm.processor.prompts.template.source):
            yield "that --chat-template"

    def _imposed(self, llm: LLM) -> Iterator[str]:
        pair = llm.pair
        asked = {"kv_type": LoadConfig.kv_type, **pair.target.preset.load, **self.load}
        if pair.config.kv_type != asked["kv_type"]:
            yield f"--kv-type {pair.config.kv_type}"
        if "lora" in llm.options.config.given - self.load.keys():
            yield "--lora"
        if llm.options.template and self.template_source is None:
            yield "--chat-template"


def _is_loaded_with(llm: LLM, name: str, value: object) -> bool:
    pair = llm.pair
    match name, value:
        case "ctx", int(tokens):
            return pair.config.ctx == min(tokens, pair.target.header.number("context_length"))
        case "learn", _:
            return llm.learner is not None
        case "threads", _:
            return pair.plan.machine.threads == value
        case "mmproj", _:
            return pair.plan.projector is not None and str(pair.plan.projector.path) == value
        case "lora", _:
            return list(pair.config.lora) == value
        case "images", "auto" | "off":  # The chat itself keeps images back.
            return True
        case "images", "on":
            return pair.projector is not None
    return name in described(LoadConfig) and getattr(pair.config, name) == value


def _drafts_as(llm: LLM, asked: DraftRequest) -> bool:
    """Drafters do not change the answer, so `auto` leaves the choice to the server."""
    drafters = llm.pair.drafters
    if not drafters.is_on and (asked.length == 0 or asked.values == [NONE]):
        return True
    if asked.length not in (None, drafters.length):
        return False
    wanted = set(asked.values) - {AUTO}
    names = [
        {spec.info.reference, *([MTP] if isinstance(spec, MtpSpec) else ())}
        for spec in drafters.active_specs
    ]
    names += [{LOOKUP}] if drafters.is_on and drafters.lookup else []
    has_no_other = AUTO in asked.methods or all(each & wanted for each in names)
    return has_no_other and wanted <= set().union(*names)
