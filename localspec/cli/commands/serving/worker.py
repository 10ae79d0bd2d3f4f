"""The `localspec worker` command."""

import os
from typing import Annotated

from typer import Option

from localspec.cli import options
from localspec.cli.running import INTERRUPTED, command


def worker(
    host: Annotated[str, Option(metavar="ADDRESS", help="Listen here.")] = "127.0.0.1",
    port: options.Port = 50052,
    no_key: Annotated[
        bool,
        Option("--no-key", help="Admit any client, such as llama-server. Each can run code here."),
    ] = False,
    memory: Annotated[
        int | None,
        Option(
            parser=options.memory_size,
            metavar="GB",
            help="Offer at most this much of each device. The default is all that is free.",
        ),
    ] = None,
    threads: Annotated[
        int | None,
        Option(
            min=1, max=512, metavar="N", help="Use N threads. The default is one for each core."
        ),
    ] = None,
    verbose: options.Verbose = False,
) -> None:
    """Lend this machine's GPUs, or else its CPU, to another machine's --rpc.

    It admits only clients that have its key, in LOCALSPEC_RPC_KEY. Nothing is encrypted.

    \b
    Examples:
      localspec worker --host 192.168.1.20
      localspec worker --memory 12
    """
    with command(verbose=verbose) as reporter:
        from localspec.server.rpc_worker import lend_devices

        try:
            lend_devices(host, port, memory, threads, reporter, keyed=not no_key)
        except KeyboardInterrupt:  # A client's buffers are in use, so ggml must not clean up.
            os._exit(INTERRUPTED)
