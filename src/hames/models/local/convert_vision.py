"""Converts SmolVLM's image encoder to the second GGUF file that llama.cpp reads pictures with."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import MODEL_ARCH, GGMLQuantizationType, GGUFType, GGUFWriter, VisionProjectorType, get_tensor_name_map

from hames.models.local.checkpoint import Tensor, bad_model
from hames.models.local.gguf_file import BLOCK_LENGTH, Planned, write_gguf
from hames.models.local.job import Report

PROJECTOR_FILE = "projector.gguf"
# A picture is read as a whole, and in tiles, this many along its longer side. Each costs seconds on a CPU.
_TILES_A_SIDE = 1
_HALF = [0.5, 0.5, 0.5]


def is_vision(tensor_name: str) -> bool:
    return tensor_name.startswith(("model.vision_model.", "model.connector."))


def write_projector(config: Any, tensors: Mapping[str, Tensor], folder: Path, report: Report) -> None:
    # The defaults are those of the architecture, which a checkpoint's config may leave out.
    vision = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12} | config["vision_config"]
    writer = GGUFWriter(None, "clip")
    writer.add_type(GGUFType.MMPROJ)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config.get("scale_factor", 2))
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_preproc_image_size(vision["image_size"] * _TILES_A_SIDE)
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision.get("num_attention_heads", 16))
    writer.add_vision_attention_layernorm_eps(vision.get("layer_norm_eps", 1e-6))
    writer.add_vision_image_mean(_HALF)
    writer.add_vision_image_std(_HALF)
    writer.add_vision_use_gelu(True)
    write_gguf(writer, _plan(tensors, vision["num_hidden_layers"]), folder / PROJECTOR_FILE, report)


def _plan(tensors: Mapping[str, Tensor], layers: int) -> dict[str, Planned]:
    names = get_tensor_name_map(MODEL_ARCH.MMPROJ, layers)
    plan = {}
    for source_name in filter(is_vision, tensors):
        name, tensor = names.get_name(source_name, try_suffixes=(".weight", ".bias")), tensors[source_name]
        if name is None:
            raise bad_model(f"{tensor.file} holds {source_name}, which is no part of SmolVLM's image encoder")
        is_matrix = len(tensor.shape) == 2 and "embd" not in name and tensor.shape[1] % BLOCK_LENGTH == 0
        plan[name] = Planned(tensor, GGMLQuantizationType.Q8_0 if is_matrix else GGMLQuantizationType.F32)
    return plan
