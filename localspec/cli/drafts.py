"""The `localspec drafts` command."""

from localspec.cli import options
from localspec.cli.running import command, print_json


def drafts(
    model: options.Model, json: options.Json = False, verbose: options.Verbose = False
) -> None:
    """List the drafters that work with a model, and say why others do not.

    Looks in the catalog, the model's repository, and the folders of Hugging Face, llama.cpp,
    LM Studio and Ollama. It changes nothing in them, and downloads only headers.

    \b
    Examples:
      localspec drafts smollm2-1.7b
      localspec drafts ./model.gguf --json
    """
    with command(verbose=verbose) as reporter:
        from localspec.drafters.search import find_drafters
        from localspec.models.info import find_model_info
        from localspec.ui.reports.drafts import show_drafters
        from localspec.ui.terminal.console import make_report_console

        target = find_model_info(model, reporter, prefer_header=True)
        findings = find_drafters(target, reporter)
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
                }
                for finding in findings
            ]
            print_json({"target": target.reference, "drafters": records})
        else:
            show_drafters(make_report_console(), target.name, findings)
