"""Making a report fit to be posted: no prompt, no address, no folder and no user's name."""

import os
import re
from dataclasses import replace
from pathlib import PureWindowsPath

from localspec.bench.report import Findings
from localspec.bench.workload import Workload
from localspec.drafters.request import METHODS
from localspec.measure.measurements import CaseResult, MethodResult
from localspec.store.home import user_path
from localspec.store.privacy import FOLDER, without_private_detail, without_user

_SAFE_FLAGS = {
    *("--suite", "--sweep", "--concurrency", "--reasoning"),
    *("--kv-type", "--tensor-split", "--draft-device"),
}
_NAMING_FLAGS = {"--draft", "--quant", "--against-model"}
_ADDRESS = re.compile(r"\S+:\d+")


def public_name(text: str) -> str:
    """Keep a model's name or a file's, without its folder."""
    if text in METHODS:
        return text
    if "://" in text:
        text = "/".join(re.split("[?#]", text)[0].split("/")[3:])
    elif "\\" in text or (text and os.path.lexists(user_path(text))) or FOLDER.match(text):
        text = PureWindowsPath(text).name  # It splits at either kind of slash.
    return without_user(text)


def public_flag(flag: str, value: object, metavar: str) -> list[str]:
    """Only a value that is known to be harmless is shown."""
    if flag in _NAMING_FLAGS:
        return [flag, public_name(str(value))]
    return [flag, str(value) if flag in _SAFE_FLAGS or isinstance(value, int | float) else metavar]


def for_posting(findings: Findings, workload: Workload) -> Findings:
    """Rename all that the user or another server has named."""
    assert findings.conditions is not None
    settings, conditions = findings.settings, findings.conditions
    if workload.inventory:
        formats = dict.fromkeys(file.kind for file in workload.inventory.files)
        settings = settings._replace(workload=f"own prompts ({', '.join(formats)})")
    drafts = {name for each in findings.methods.values() for name in each.drafters} - set(METHODS)

    def method_name(name: str) -> str:
        return without_user(name) if any(draft in name for draft in drafts) else name

    def category_name(name: str) -> str:
        is_own = workload.inventory or settings.sweep == "quant"
        return without_private_detail(name) if is_own else name

    def public_reply(reply: MethodResult) -> MethodResult:
        counts = {method_name(name): it for name, it in reply.statistics.by_drafter.items()}
        pauses = {method_name(name): reason for name, reason in reply.pauses.items()}
        return replace(
            reply, statistics=replace(reply.statistics, by_drafter=counts), pauses=pauses
        )

    def public_case(case: CaseResult) -> CaseResult:
        replies = {method_name(name): public_reply(it) for name, it in case.replies.items()}
        return replace(case, category=category_name(case.category), replies=replies)

    methods = [
        replace(
            method,
            name=method_name(method.name),
            flags=tuple(it if it.startswith("--") else public_name(it) for it in method.flags),
            drafters=tuple(map(method_name, method.drafters)),
            server=method.server and public_name(method.server),
        )
        for method in findings.methods.values()
    ]
    return replace(
        findings,
        settings=settings,
        conditions=replace(
            conditions,
            model=public_name(conditions.model),
            backend=_ADDRESS.sub("worker", conditions.backend),
        ),
        files=[replace(file, name=public_name(file.name)) for file in findings.files],
        methods={method.name: method for method in methods},
        cases=list(map(public_case, findings.cases)),
    )
