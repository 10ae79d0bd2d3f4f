"""The `localspec doctor` command."""

from typing import Annotated

import typer

from localspec.cli import options
from localspec.cli.running import FAILED, command, print_json


def doctor(
    self_test: Annotated[
        bool,
        typer.Option(
            "--self-test",
            help="Also try each kind of drafter on generated models, for a report to post.",
        ),
    ] = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Show the backend, kernels and memory that localspec has, and how to fix an idle GPU.

    \b
    Examples:
      localspec doctor
      localspec doctor --self-test
      localspec doctor --json
    """
    with command(verbose=verbose) as reporter:
        from dataclasses import asdict

        import msgspec

        from localspec.plan.diagnostics import diagnose
        from localspec.plan.fit.json_record import machine_record
        from localspec.ui.reports.doctor import show_diagnostics

        diagnostics, results = diagnose(), []
        if self_test:
            from localspec.selftest.runner import run_checks

            diagnostics, results = diagnostics.for_posting(), run_checks(reporter)
        if json:
            fields = asdict(diagnostics)
            if results:
                fields["checks"] = msgspec.to_builtins(results)
            del fields["machine"]
            print_json(fields | machine_record(diagnostics.machine))
        else:
            show_diagnostics(diagnostics, results)
        if not all(result.passed for result in results):
            raise typer.Exit(FAILED)
