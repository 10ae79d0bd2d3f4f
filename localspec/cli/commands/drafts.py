"""The `localspec drafts` command."""

from localspec.cli import options
from localspec.cli.running import command, print_json


def drafts(
    model: options.Model, json: options.Json = False, verbose: options.Verbose = False
) -> None:
    """Rank the drafters that work with a model by expected speed, and say why others do not.

    Looks in the catalog, the model's repository, and the folders of Hugging Face, llama.cpp,
    LM Studio and Ollama. It changes nothing in them, and downloads only headers.

    \b
    Examples:
      localspec drafts smollm2-1.7b
      localspec drafts ./model.gguf --json
    """
    with command(verbose=verbose) as reporter:
        from localspec.config import LoadConfig
        from localspec.drafters.request import DraftPlan
        from localspec.drafters.search import find_drafters
        from localspec.models.info import find_model_info
        from localspec.models.names import resolve
        from localspec.plan.hardware.choose import this_machine
        from localspec.plan.load_plan import LoadPlan
        from localspec.plan.own_drafts import fastest_first
        from localspec.reporting import Reporter
        from localspec.ui.reports.drafts import chat_command, show_drafters

        target = find_model_info(named := resolve(model), reporter, prefer_header=True)
        findings = find_drafters(target, reporter)
        config = LoadConfig(use="measurement").with_preset(named.preset)
        machine, lookup = this_machine(config, Reporter()), DraftPlan.of(lookup=True)
        ranked = fastest_first(LoadPlan.of(target, lookup, config, machine), findings)
        failed = [finding for finding in findings if finding.problem is not None]
        if json:
            records = [
                {
                    "name": finding.name,
                    "draft": finding.draft,
                    "kind": finding.kind,
                    "head": finding.head,
                    "origin": finding.origin,
                    "bytes": finding.size,
                    "works": finding.problem is None,
                    "reason": finding.problem,
                    "checked": finding.checked,
                    "other_vocabulary": finding.other_vocabulary,
                    "expected_speedup": gain and {"low": gain.low, "high": gain.high},
                    "command": gain and chat_command(target.reference, finding),
                }
                for finding, gain in (*ranked, *((each, None) for each in failed))
            ]
            print_json({"target": target.reference, "drafters": records})
        else:
            show_drafters(target, ranked, failed)
