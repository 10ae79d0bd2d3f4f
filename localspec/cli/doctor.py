"""The `localspec doctor` command."""

from localspec.cli import options
from localspec.cli.running import command, print_json


def doctor(json: options.Json = False, verbose: options.Verbose = False) -> None:
    """Show the backend, kernels and memory that localspec has, and how to fix an idle GPU.

    \b
    Examples:
      localspec doctor
      localspec doctor --json
    """
    with command(verbose=verbose):
        from dataclasses import asdict

        from localspec.plan.diagnostics import diagnose
        from localspec.plan.fit.json_record import machine_record
        from localspec.ui.reports.doctor import show_diagnostics
        from localspec.ui.terminal.console import make_report_console

        diagnostics = diagnose()
        if json:
            fields = asdict(diagnostics)
            del fields["machine"]
            print_json(fields | machine_record(diagnostics.machine))
        else:
            show_diagnostics(make_report_console(), diagnostics)
