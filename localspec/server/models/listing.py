"""The models that are served, as each API describes them."""

import hashlib
from datetime import UTC, datetime, timedelta
from pathlib import Path

from localspec import __version__
from localspec.server.dialects.parsing import Json
from localspec.server.models.description import capabilities, parameter_size
from localspec.server.models.pool import ModelPool
from localspec.server.models.registry import ModelRegistry, ServedModel

_OLLAMA_VERSION = "0.12.11"  # Apps refuse an older server. This release's API is served.
_FOREVER = timedelta(days=36500)


class Listing:
    """Clients shorten their history to a model's context, so it is given as it is served."""

    def __init__(self, pool: ModelPool, registry: ModelRegistry) -> None:
        self._pool, self._loader, self._registry = pool, pool.loader, registry

    def models(self, name: str) -> Json:
        """OpenAI's and Anthropic's clients both read this. A name asks for one model."""
        if name := name.strip("/"):
            return self._record(self._registry.find(name))
        records = [*map(self._record, self._registry.all())]
        ids = [record["id"] for record in records] or [None]
        ends = {"first_id": ids[0], "last_id": ids[-1], "has_more": False}
        return {"object": "list", "data": records, **ends}

    def props(self, name: str) -> Json:
        model = self._registry.find(name)
        return {
            "default_generation_settings": {"n_ctx": self._loader.context(model)},
            "total_slots": 1 if model.embeds else self._loader.options.config.parallel,
            "model_alias": model.name,
            "model_path": Path(model.named.path or "").name,
            "chat_template": self._template(model),
            "modalities": {"vision": self._loader.reads_images(model), "audio": False},
            "build_info": f"localspec {__version__}",
        }

    def version(self) -> Json:
        return {"version": _OLLAMA_VERSION, "localspec": __version__}

    def tags(self) -> Json:
        return {"models": [*map(_tag, self._registry.all())]}

    def running(self) -> Json:
        now, left = datetime.now(UTC), self._pool.seconds_left
        models = []
        for model, seconds in left.items():
            stays = timedelta(seconds=min(max(0, seconds), _FOREVER.total_seconds()))
            size, on_gpus = self._loader.memory(model)
            models.append(
                _tag(model)
                | {
                    "size": size,
                    "size_vram": on_gpus,
                    "expires_at": (now + stays).isoformat(),
                    "context_length": self._loader.context(model),
                }
            )
        return {"models": models}

    def show(self, model: ServedModel) -> Json:
        figures = {
            "general.parameter_count": model.parameters,
            f"{model.architecture}.context_length": self._loader.context(model),
        }
        return {
            "modified_at": _time(model),
            "details": _details(model),
            "modelfile": "",
            "parameters": f"num_ctx {self._loader.context(model)}",
            "template": self._template(model),
            "model_info": model.metadata | figures,
            "capabilities": capabilities(model, reads_images=self._loader.reads_images(model)),
        }

    def _template(self, model: ServedModel) -> str:
        chosen = self._loader.options_for(model).template
        return chosen.source if chosen else model.template

    def _record(self, model: ServedModel) -> Json:
        context = self._loader.context(model)
        return {
            "id": model.name,
            "object": "model",
            "created": model.modified,
            "owned_by": "localspec",
            "type": "model",
            "display_name": model.name,
            "created_at": _time(model),
            "lifecycle": "active",
            # Editors look for the context under each of these names.
            **dict.fromkeys(("max_model_len", "context_length", "max_input_tokens"), context),
        }


def _tag(model: ServedModel) -> Json:
    return {
        "name": model.name,
        "model": model.name,
        "modified_at": _time(model),
        "size": model.size,
        "digest": hashlib.sha256(model.stamp.text.encode()).hexdigest(),
        "details": _details(model),
    }


def _details(model: ServedModel) -> Json:
    return {
        "parent_model": "",
        "format": "gguf",
        "family": model.architecture,
        "families": [model.architecture],
        "parameter_size": parameter_size(model.parameters),
        "quantization_level": model.quant,
    }


def _time(model: ServedModel) -> str:
    return datetime.fromtimestamp(model.modified, UTC).isoformat()
