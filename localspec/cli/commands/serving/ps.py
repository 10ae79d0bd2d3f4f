"""The `localspec ps` command."""

from localspec.cli import options
from localspec.cli.running import command, print_json


def ps(json: options.Json = False, verbose: options.Verbose = False) -> None:
    """Show your running servers, and the models that they have loaded.

    The speed and the acceptance are those of a model's last ten replies.

    \b
    Examples:
      localspec ps
      localspec ps --json
    """
    with command(verbose=verbose, needs_runtime=False):
        import msgspec

        from localspec.store.servers import running_servers
        from localspec.ui.reports.servers import show_servers

        servers = [(it, it.status(with_memory=True)) for it in running_servers()]
        if json:
            records = [
                {"url": it.url, "pid": it.pid} | msgspec.to_builtins(status)
                for it, status in servers
            ]
            print_json({"servers": records})
        else:
            show_servers(servers)
