"""The `localspec pull` command."""

from localspec.cli import options
from localspec.cli.running import command, print_result


def pull(
    model: options.Model,
    draft: options.Draft = None,
    yes: options.Yes = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Download a model with its draft and its projector, to use them offline.

    \b
    Examples:
      localspec pull smollm2-1.7b
      localspec pull Qwen/Qwen3-8B-GGUF:Q4_K_M --draft ggml-org/Qwen3-0.6B-GGUF:Q8_0
    """
    with command(yes=yes, verbose=verbose) as reporter:
        from localspec.drafters.request import DraftRequest
        from localspec.drafters.resolve import DraftAccess, resolve_drafters
        from localspec.models.info import ModelInfo
        from localspec.models.install import add_projector
        from localspec.models.names import resolve
        from localspec.models.projector import projector_of
        from localspec.models.resolve import obtain

        request = DraftRequest.parse(draft or None)
        named = resolve(model)
        target = obtain(named, reporter, may_embed=True, with_projector=True)
        has_vision = named.entry and named.entry.projector
        if has_vision and projector_of(target) is None:  # The model was fetched for text alone.
            add_projector(target, reporter)
        models = [target]
        if not target.embeds:
            plan = resolve_drafters(ModelInfo.read(target), request, DraftAccess.DOWNLOAD, reporter)
            models += [spec.info.files for spec in plan.specs if not spec.is_inside]
        records = [{"name": it.reference, "files": list(map(str, it.shards))} for it in models]
        text = "\n".join(f"{it.reference} is ready: {it.shards[0]}" for it in models)
        print_result({"models": records}, text, as_json=json)
