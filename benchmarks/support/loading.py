"""Models that are loaded with nothing measured yet."""

from localspec.llm.llm import LLM
from localspec.llm.options import ModelOptions
from localspec.ui.terminal.reporter import TerminalReporter
from testkit.plans import parse_flags


def options_of(*drafts, **flags):
    request, config = parse_flags(*drafts, **flags)
    return ModelOptions(drafts=request, config=config, recalibrate=True)


def open_llm(model, *drafts):
    """Load the model as `localspec chat MODEL` does the first time."""
    return LLM.of(model, options_of(*drafts), TerminalReporter())
