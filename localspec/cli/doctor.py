"""localspec doctor"""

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

        from localspec.plan.checkup import check_up
        from localspec.plan.fit_record import machine_record
        from localspec.ui.checkup_table import show_checkup
        from localspec.ui.terminal import make_report_console

        checkup = check_up()
        if json:
            fields = asdict(checkup)
            del fields["machine"]
            print_json(fields | machine_record(checkup.machine))
        else:
            show_checkup(make_report_console(), checkup)
