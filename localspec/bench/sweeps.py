"""The same prompts under changed conditions. Each condition takes the place of a category."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from localspec.errors import LocalspecError
from localspec.messages.case import Case
from localspec.models.library.installed import installed_models
from localspec.models.names import Library, resolve
from localspec.models.reference import parse_name
from localspec.plan.hardware.limits import default_threads, usable_processors
from localspec.runtime.vocabulary import Vocabulary

LENGTHS = (1, 2, 3, 4, 7, 15)

_TEMPERATURES = (0.0, 0.4, 0.8, 1.2)
_ADDED_TOKENS = (512, 2048, 4096, 16384, 65536)
_ROOM_FOR_A_PROMPT = 256  # tokens
_SYSTEM_PROMPTS = {
    "a persona": "You are Brine, a retired lighthouse cat. Speak in salty dialect, grumble about "
    "gulls, and never break character.",
    "a strict format": "REPLY IN CAPITALS ONLY. BEGIN EVERY LINE WITH ITS NUMBER AND '>>'. USE NO "
    "MARKDOWN AND NO LINE OF MORE THAN EIGHT WORDS.",
    "another language": "Du bist ein gewissenhafter Assistent. Antworte immer auf Deutsch, "
    "förmlich und in ganzen Sätzen, auch wenn die Frage auf Englisch gestellt wird.",
}
_TRANSCRIPT = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n"
    "{% endfor %}Assistant:"
)


def by_temperature(cases: Sequence[Case]) -> Iterator[Case]:
    for case in cases:
        for temperature in _TEMPERATURES:
            category = f"temperature {temperature:g}"
            yield replace(case, category=category, settings={"temperature": temperature})


def by_system_prompt(cases: Sequence[Case]) -> Iterator[Case]:
    for case in cases:
        yield replace(case, category="as it is")
        for label, text in _SYSTEM_PROMPTS.items():
            yield replace(case.with_system(text), category=label)


def by_template(cases: Sequence[Case]) -> Iterator[Case]:
    for case in cases:
        yield replace(case, category="its template")
        yield replace(
            case,
            category="a plain transcript",
            template=_TRANSCRIPT,
            settings={"stop": ["\nUser:"]},
        )


def by_context(cases: Sequence[Case], vocabulary: Vocabulary, room: int) -> Iterator[Case]:
    """Python's own manual goes before each question, in as many lengths as `room` tokens hold."""
    from pydoc_data.topics import topics

    counts = [count for count in _ADDED_TOKENS if count + _ROOM_FOR_A_PROMPT <= room]
    if not counts:
        raise LocalspecError("The context is too short for a sweep of it.", "Raise --ctx.")
    manual = vocabulary.tokenize("\n".join(topics.values()), parse_control=False)
    yield from (replace(case, category="as it is") for case in cases)
    for count in counts:
        notes = b"".join(map(vocabulary.piece, manual[:count])).decode(errors="ignore")
        for case in cases:
            first = f"{notes}\n\nThose notes are background only. {case.turns[0]}"
            yield replace(case, category=f"{count:,} more tokens", turns=(first, *case.turns[1:]))


def thread_counts(most: int | None) -> list[int]:
    """The default comes first, so that a report gives its conditions."""
    usual = most or default_threads()
    counts = [
        usual,
        *([] if most else [usable_processors()]),
        usual * 3 // 4,
        usual // 2,
        usual // 4,
    ]
    if len(distinct := list(dict.fromkeys(filter(None, counts)))) == 1:
        raise LocalspecError("With one thread there is nothing to sweep.", "Give --threads 2.")
    return distinct


def other_quants(reference: str, wanted: Sequence[str]) -> list[str]:
    """Return a MODEL for each quant or file that is `wanted`, or else for all that are here."""
    name = source.name if (source := resolve(reference).source) else None
    others = [
        f"{name}:{each}" if name and parse_name(each) and not Library().find(each) else each
        for each in wanted
    ] or [model.reference for model in installed_models() if model.complete and model.name == name]
    distinct = {each.lower(): each for each in others if each.lower() != reference.lower()}
    if not distinct:
        raise LocalspecError(
            f"There is no other quant of {reference} to compare it with.",
            "Add --quant QUANT, or --quant FILE.gguf.",
        )
    return list(distinct.values())
