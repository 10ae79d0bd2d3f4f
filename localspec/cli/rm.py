"""localspec rm"""

from localspec.cli import options
from localspec.cli.running import command, print_json


def rm(
    model: options.Model,
    yes: options.Yes = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Delete a model that localspec downloaded or made.

    \b
    Examples:
      localspec rm smollm2-1.7b:Q8_0    one quant
      localspec rm smollm2-1.7b         every quant
    """
    with command(yes=yes, verbose=verbose) as reporter:
        from localspec.models.library import remove
        from localspec.models.resolve import find_installed
        from localspec.reporting import format_size
        from localspec.ui.terminal import printable

        models = find_installed(model)
        names = list(dict.fromkeys(each.reference for each in models))
        if reporter.can_ask:
            reporter.confirm(f"delete {', '.join(names)}")
        freed = remove(models)
        if json:
            print_json({"removed": names, "freed_bytes": freed})
        else:
            print(printable(f"Removed {', '.join(names)}, which freed {format_size(freed)}."))
