"""The models that are served, as each API describes them."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from localspec import __version__
from localspec.server.dialects.parsing import Json
from localspec.server.models.pool import ModelPool
from localspec.server.models.registry import ModelRegistry, ServedModel

_OLLAMA_VERSION = "0.12.11"  # Apps refuse an older server. This one's API is what is served.
_FOREVER = timedelta(days=36500)


class Listing:
    """Clients shorten their history to a model's context, so it is given as it is served."""

    def __init__(self, pool: ModelPool, registry: ModelRegistry) -> None:
        self._pool, self._loader, self._registry = pool, pool.loader, registry

    def models(self, name: str) -> Json:
        """OpenAI's and Anthropic's clients both read this. With a name, it is of one model."""
        if name := name.strip("/"):
            return self._record(self._registry.find(name))
        records = [*map(self._record, self._registry.all())]
        ids = [record["id"] for record in records] or [None]
        ends = {"first_id": ids[0], "last_id": ids[-1], "has_more": False}
        return {"object": "list", "data": records, **ends}

    def props(self, name: str) -> Json:
        served = self._registry.find(name)
        return {
            "default_generation_settings": {"n_ctx": self._loader.context(served)},
            "total_slots": 1 if served.embeds else self._loader.options.config.parallel,
            "model_alias": served.name,
            "model_path": Path(served.model.path or "").name,
            "chat_template": self._template(served),
            "modalities": {"vision": self._loader.reads_images(served), "audio": False},
            "build_info": f"localspec {__version__}",
        }

    def version(self) -> Json:
        return {"version": _OLLAMA_VERSION, "localspec": __version__}

    def tags(self) -> Json:
        return {"models": [*map(_tag, self._registry.all())]}

    def running(self) -> Json:
        now, left = datetime.now(UTC), self._pool.seconds_left
        models = []
        for served, seconds in left.items():
            stays = timedelta(seconds=min(max(0, seconds), _FOREVER.total_seconds()))
            footprint = self._loader.footprint(served)
            models.append(
                _tag(served)
                | {
                    "size": footprint.total + footprint.host,
                    "size_vram": footprint.total if self._loader.machine.gpus else 0,
                    "expires_at": (now + stays).isoformat(),
                    "context_length": self._loader.context(served),
                }
            )
        return {"models": models}

    def show(self, served: ServedModel) -> Json:
        can = {
            "embedding": served.embeds,
            "completion": not served.embeds,
            "tools": not served.embeds,
            "insert": served.can_infill and not served.embeds,
            "vision": self._loader.reads_images(served),
            "thinking": served.can_reason and not served.embeds,
        }
        figures = {
            "general.parameter_count": served.parameters,
            f"{served.architecture}.context_length": self._loader.context(served),
        }
        return {
            "modified_at": _time(served),
            "details": _details(served),
            "modelfile": "",
            "parameters": f"num_ctx {self._loader.context(served)}",
            "template": self._template(served),
            "model_info": served.metadata | figures,
            "capabilities": [name for name, is_able in can.items() if is_able],
        }

    def _template(self, served: ServedModel) -> str:
        chosen = self._loader.options_for(served).template
        return chosen.source if chosen else served.template

    def _record(self, served: ServedModel) -> Json:
        context = self._loader.context(served)
        return {
            "id": served.name,
            "object": "model",
            "created": int(served.modified),
            "owned_by": "localspec",
            "type": "model",
            "display_name": served.name,
            "created_at": _time(served),
            "lifecycle": "active",
            # Editors look for the context under each of these names.
            **dict.fromkeys(("max_model_len", "context_length", "max_input_tokens"), context),
        }


def _tag(served: ServedModel) -> Json:
    return {
        "name": served.name,
        "model": served.name,
        "modified_at": _time(served),
        "size": served.size,
        "digest": served.digest,
        "details": _details(served),
    }


def _details(served: ServedModel) -> Json:
    count = served.parameters
    return {
        "parent_model": "",
        "format": "gguf",
        "family": served.architecture,
        "families": [served.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
        "quantization_level": served.quant,
    }


def _time(served: ServedModel) -> str:
    return datetime.fromtimestamp(int(served.modified), UTC).isoformat()
