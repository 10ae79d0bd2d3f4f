"""SmolVLM's vision tower and connector, as the projector that llama.cpp calls Idefics3."""

import json
from collections.abc import Mapping
from pathlib import Path

import gguf

from localspec.models.convert.safetensors import StoredTensor, checkpoint_tensors
from localspec.models.gguf.writer import Planned, planned, quantized, write_gguf
from localspec.reporting import Advance

PREPROCESSOR = "preprocessor_config.json"
VISION_TYPE = "idefics3"
VISION_TENSORS = ("model.vision_model.", "model.connector.")


def has_vision_tower(files: Mapping[str, Path]) -> bool:
    return bool(json.loads(files["config.json"].read_bytes())["model_type"] == VISION_TYPE)


def write_projector(files: Mapping[str, Path], path: Path, advance: Advance) -> None:
    config, images = (
        json.loads(files[name].read_bytes()) for name in ("config.json", PREPROCESSOR)
    )
    tower = config["vision_config"]
    vision = {
        "image_size": tower["image_size"],
        "patch_size": tower["patch_size"],
        "embedding_length": tower["hidden_size"],
        "feed_forward_length": tower["intermediate_size"],
        "block_count": tower["num_hidden_layers"],
        "attention.head_count": tower["num_attention_heads"],
        "attention.layer_norm_epsilon": tower["layer_norm_eps"],
        "projection_dim": config["text_config"]["hidden_size"],
        "projector.scale_factor": config["scale_factor"],
        "image_mean": images["image_mean"],
        "image_std": images["image_std"],
        "preproc_image_size": images["size"]["longest_edge"],
    }
    metadata = {f"clip.vision.{key}": value for key, value in vision.items()} | {
        "general.type": "mmproj",
        "clip.projector_type": "idefics3",
        "clip.has_vision_encoder": True,
        "clip.use_gelu": True,
    }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, tower["num_hidden_layers"])
    plan = [
        _planned(f"{names[name.rpartition('.')[0]]}.{name.rpartition('.')[2]}", tensor)
        for name, tensor in checkpoint_tensors(files).items()
        if name.startswith(VISION_TENSORS)
    ]
    write_gguf(path, "clip", metadata, plan, advance)


def _planned(name: str, tensor: StoredTensor) -> Planned:
    """llama.cpp wants gains, biases and embeddings in F32."""
    kind = "F32" if len(tensor.shape) == 1 or "_embd" in name else "F16"
    return planned(name, kind, tensor.shape, lambda: quantized(tensor.as_float32(), kind))
