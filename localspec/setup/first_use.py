"""Setting up when a command first needs llama.cpp. Every start imports this, so it is light."""

from localspec.reporting import Reporter
from localspec.runtime.library.installation import is_installed


def set_up_if_missing(reporter: Reporter) -> None:
    if not is_installed():
        from localspec.setup.installer import Requirements, set_up

        reporter.notice("llama.cpp is not installed yet, so `localspec setup` runs first.")
        set_up(Requirements(), reporter)
