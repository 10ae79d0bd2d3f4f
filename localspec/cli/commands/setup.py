"""The `localspec setup` command."""

from typing import Annotated, Literal

from typer import Option

from localspec.cli import options
from localspec.cli.running import command, print_json


def setup(
    backend: Annotated[
        Literal["cpu", "cuda", "metal", "rocm", "vulkan"] | None,
        Option(case_sensitive=False, help="Take this backend. The default is the best that works."),
    ] = None,
    rpc: Annotated[
        bool, Option("--rpc", help="Include the RPC backend, which needs a build from source.")
    ] = False,
    from_source: Annotated[
        bool, Option("--from-source", help="Compile it, as a set CMAKE_ARGS also does.")
    ] = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Install llama.cpp for this machine's GPU: prebuilt, or from source if nothing fits.

    A build that already uses the GPU stays. Other commands run this if llama.cpp is missing.

    \b
    Examples:
      localspec setup
      localspec setup --backend vulkan
    """
    with command(verbose=verbose, needs_runtime=False) as reporter:
        from localspec.plan.hardware.machine import CPU, CUDA, METAL, ROCM, VULKAN
        from localspec.runtime.library.installation import VERSION
        from localspec.setup.installer import Requirements, set_up

        named = {each.lower(): each for each in (CPU, CUDA, METAL, ROCM, VULKAN)}.get(backend or "")
        runtime = set_up(Requirements(named, rpc, from_source), reporter)
        gpus = [{"backend": kind, "name": name} for kind, name in runtime.gpus]
        if json:
            print_json(
                {"llama_cpp_python": VERSION, "built_backends": runtime.backends, "gpus": gpus}
            )
        else:
            place = " + ".join(f"{name} ({kind})" for kind, name in runtime.gpus) or CPU
            reporter.notice(f"llama.cpp is ready, and runs on the {place}.")
