"""The models on offer, as each API describes them."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from localspec import __version__
from localspec.server.dialects.parsing import Json
from localspec.server.models.pool import ModelPool
from localspec.server.models.registry import Offer, Offers

_OLLAMA_VERSION = "0.12.11"  # Apps refuse an older server. This one's API is what is served.
_FOREVER = timedelta(days=36500)


class Listing:
    """Clients shorten their history to a model's context, so it is given as it is served."""

    def __init__(self, pool: ModelPool, offers: Offers) -> None:
        self._pool, self._loader, self._offers = pool, pool.loader, offers

    def models(self, name: str) -> Json:
        """OpenAI's and Anthropic's clients both read this. With a name, it is of one model."""
        if name := name.strip("/"):
            return self._record(self._offers.find(name))
        records = [*map(self._record, self._offers.all())]
        ids = [record["id"] for record in records] or [None]
        ends = {"first_id": ids[0], "last_id": ids[-1], "has_more": False}
        return {"object": "list", "data": records, **ends}

    def props(self, name: str) -> Json:
        offer = self._offers.find(name)
        return {
            "default_generation_settings": {"n_ctx": self._loader.context(offer)},
            "total_slots": 1 if offer.embeds else self._loader.settings.config.parallel,
            "model_alias": offer.name,
            "model_path": Path(offer.model.path or "").name,
            "chat_template": self._template(offer),
            "modalities": {"vision": self._loader.reads_images(offer), "audio": False},
            "build_info": f"localspec {__version__}",
        }

    def version(self) -> Json:
        return {"version": _OLLAMA_VERSION, "localspec": __version__}

    def tags(self) -> Json:
        return {"models": [*map(_tag, self._offers.all())]}

    def running(self) -> Json:
        now, left = datetime.now(UTC), self._pool.seconds_left
        models = []
        for offer, seconds in left.items():
            stays = timedelta(seconds=min(max(0, seconds), _FOREVER.total_seconds()))
            footprint = self._loader.footprint(offer)
            models.append(
                _tag(offer)
                | {
                    "size": footprint.total + footprint.host,
                    "size_vram": footprint.total if self._loader.machine.gpus else 0,
                    "expires_at": (now + stays).isoformat(),
                    "context_length": self._loader.context(offer),
                }
            )
        return {"models": models}

    def show(self, offer: Offer) -> Json:
        can = {
            "embedding": offer.embeds,
            "completion": not offer.embeds,
            "tools": not offer.embeds,
            "insert": offer.can_infill and not offer.embeds,
            "vision": self._loader.reads_images(offer),
            "thinking": offer.can_reason and not offer.embeds,
        }
        served = {
            "general.parameter_count": offer.parameters,
            f"{offer.architecture}.context_length": self._loader.context(offer),
        }
        return {
            "modified_at": _time(offer),
            "details": _details(offer),
            "modelfile": "",
            "parameters": f"num_ctx {self._loader.context(offer)}",
            "template": self._template(offer),
            "model_info": offer.metadata | served,
            "capabilities": [name for name, is_able in can.items() if is_able],
        }

    def _template(self, offer: Offer) -> str:
        chosen = self._loader.settings.template
        return chosen[0] if chosen and offer == self._loader.default else offer.template

    def _record(self, offer: Offer) -> Json:
        context = self._loader.context(offer)
        return {
            "id": offer.name,
            "object": "model",
            "created": int(offer.modified),
            "owned_by": "localspec",
            "type": "model",
            "display_name": offer.name,
            "created_at": _time(offer),
            "lifecycle": "active",
            # Editors look for the context under each of these names.
            **dict.fromkeys(("max_model_len", "context_length", "max_input_tokens"), context),
        }


def _tag(offer: Offer) -> Json:
    return {
        "name": offer.name,
        "model": offer.name,
        "modified_at": _time(offer),
        "size": offer.size,
        "digest": offer.digest,
        "details": _details(offer),
    }


def _details(offer: Offer) -> Json:
    count = offer.parameters
    return {
        "parent_model": "",
        "format": "gguf",
        "family": offer.architecture,
        "families": [offer.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
        "quantization_level": offer.quant,
    }


def _time(offer: Offer) -> str:
    return datetime.fromtimestamp(int(offer.modified), UTC).isoformat()
