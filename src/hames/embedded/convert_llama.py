"""Converts SmolLM2, SmolLM3, Granite 3 and SmolVLM to GGUF, and for SmolVLM also the image encoder (the projector).

Tensors are converted one at a time, so that even a large model needs little memory.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, TokenType
from numpy.typing import NDArray

from hames.definitions.models import Quantization
from hames.embedded.cache import DownloadProgress, check_room
from hames.embedded.checkpoint import WEIGHTS, Tensor, bad_model, read_json, read_tensors
from hames.embedded.job import Report
from hames.embedded.sources import Fetch
from hames.errors import ModelError

MODEL_FILE = "model.gguf"
PROJECTOR_FILE = "projector.gguf"
BLOCK_LENGTH = 32  # Quantized values share one scale in blocks of this length.
_VALUES_AT_ONCE = 2**18  # Small enough to stay in the processor's cache.
# A picture is read whole, and also in this many tiles along its longer side. Each tile takes seconds on a CPU.
_TILES_A_SIDE = 1
_HALF = [0.5, 0.5, 0.5]
WEIGHTS_INDEX = f"{WEIGHTS}.index.json"
_TEMPLATE_FILE = "chat_template.jinja"
# For each architecture: the steps of its pre-tokenizer, and llama.cpp's name for that way of splitting text.
_PRE_TOKENIZERS = {
    "llama": (["Digits", "ByteLevel"], "smollm"),
    "smollm3": (["Split", "ByteLevel"], "smaug-bpe"),
    "granite": (["ByteLevel"], "refact"),
}


@dataclass(frozen=True, slots=True)
class Planned:
    source: Tensor
    stored_as: GGMLQuantizationType
    # Set for rotary query and key weights, whose rows llama.cpp wants in another order within each head.
    rows_per_head: int | None = None

    @property
    def size_bytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.source.shape, self.stored_as))


def convert(model: str, quantization: Quantization, report: Report, fetch: Fetch, target: Path) -> None:
    whole = read_json(fetch(["config.json"])["config.json"])
    has_vision = whole.get("model_type") == "idefics3"
    config = whole["text_config"] if has_vision else whole
    if (architecture := config.get("model_type")) not in _PRE_TOKENIZERS or config.get("rope_scaling"):
        raise bad_model(_unsupported(model))
    files = fetch(["tokenizer.json", "tokenizer_config.json"])
    tokenizer, settings = read_json(files["tokenizer.json"]), read_json(files["tokenizer_config.json"])
    steps, pre_tokenizer = _PRE_TOKENIZERS[architecture]
    if _pre_tokenizer_steps(tokenizer) != steps:
        raise bad_model(_unsupported(model))
    if not settings.get("chat_template") and (template := _fetch_if_there(fetch, _TEMPLATE_FILE)):
        settings["chat_template"] = template.read_text("utf-8-sig")
    tensors = _fetch_tensors(fetch)
    report(f"Converting {model} for llama.cpp ({quantization})")
    writer = GGUFWriter(None, architecture)
    writer.add_name(model)
    _add_shape(writer, config)
    _add_vocabulary(writer, tokenizer, settings, config["vocab_size"], pre_tokenizer)
    language = {name.replace("text_model.", ""): tensor for name, tensor in tensors.items() if not is_vision(name)}
    write_gguf(writer, _plan_language(language, config, quantization), target / MODEL_FILE, report)
    if has_vision:
        write_projector(whole, tensors, target, report)


def _unsupported(model: str) -> str:
    advice = f"For {model}, name a GGUF file: a path, or OWNER/REPOSITORY/FILE.gguf"
    return f"Hames converts only SmolLM2, SmolLM3, SmolVLM and Granite 3. {advice}"


def _pre_tokenizer_steps(tokenizer: Any) -> list[str]:
    first = tokenizer.get("pre_tokenizer") or {}
    return [step.get("type") for step in first.get("pretokenizers", [first])]


def _fetch_if_there(fetch: Fetch, name: str) -> Path | None:
    try:
        return fetch([name])[name]
    except ModelError as error:
        if error.code != "model_not_found":
            raise
        return None


def _fetch_tensors(fetch: Fetch) -> dict[str, Tensor]:
    """A large checkpoint is in several files, which an index lists."""
    if whole := _fetch_if_there(fetch, WEIGHTS):
        return read_tensors(whole)
    if not (index := _fetch_if_there(fetch, WEIGHTS_INDEX)):
        return read_tensors(fetch([WEIGHTS])[WEIGHTS])  # This reports the missing file.
    names = sorted(set(read_json(index)["weight_map"].values()))
    if strange := [name for name in names if Path(name).name != name]:
        raise bad_model(f"{index} names {strange[0]}, which is not in its folder")
    return {name: tensor for file in fetch(names).values() for name, tensor in read_tensors(file).items()}


def _add_shape(writer: GGUFWriter, config: Any) -> None:
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(_head_length(config))
    writer.add_rope_freq_base(config["rope_theta"])
    if config["model_type"] == "granite":
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def _head_length(config: Any) -> int:
    return int(config["hidden_size"] // config["num_attention_heads"])


def _add_vocabulary(writer: GGUFWriter, tokenizer: Any, settings: Any, size: int, pre_tokenizer: str) -> None:
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    texts = {number: text for text, number in ids.items()}
    kinds = dict.fromkeys(texts, TokenType.NORMAL) | {
        token["id"]: TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        for token in tokenizer["added_tokens"]
    }
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([texts.get(number, f"[PAD{number}]") for number in range(size)])
    writer.add_token_types([kinds.get(number, TokenType.UNUSED) for number in range(size)])
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    if settings.get("bos_token"):
        writer.add_bos_token_id(ids[settings["bos_token"]])
    writer.add_eos_token_id(ids[settings["eos_token"]])
    writer.add_add_bos_token(False)
    if template := settings.get("chat_template"):
        writer.add_chat_template(template)


def _plan_language(tensors: Mapping[str, Tensor], config: Any, quantization: Quantization) -> dict[str, Planned]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    plan = {}
    for source_name, tensor in tensors.items():
        name = names.get_name(source_name, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise bad_model(f"{tensor.file} holds {source_name}, which is no part of a Llama model")
        rotary = name.endswith(("attn_q.weight", "attn_k.weight"))
        plan[name] = Planned(tensor, _storage(name, tensor, quantization), _head_length(config) if rotary else None)
    return plan


def _storage(name: str, tensor: Tensor, quantization: Quantization) -> GGMLQuantizationType:
    if len(tensor.shape) == 1:
        return GGMLQuantizationType.F32
    if quantization == "f16" or tensor.shape[-1] % BLOCK_LENGTH:
        return GGMLQuantizationType.F16
    if not name.startswith("blk."):  # The two vocabulary tables lose the most quality from rounding.
        return GGMLQuantizationType.Q8_0
    return GGMLQuantizationType[quantization.upper()]


def is_vision(tensor_name: str) -> bool:
    return tensor_name.startswith(("model.vision_model.", "model.connector."))


def write_projector(config: Any, tensors: Mapping[str, Tensor], folder: Path, report: Report) -> None:
    # The defaults are those of the architecture, which a checkpoint's config may leave out.
    vision = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12} | config["vision_config"]
    writer = GGUFWriter(None, "clip")
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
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
    write_gguf(writer, _plan_projector(tensors, vision["num_hidden_layers"]), folder / PROJECTOR_FILE, report)


def _plan_projector(tensors: Mapping[str, Tensor], layers: int) -> dict[str, Planned]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, layers)
    plan = {}
    for source_name in filter(is_vision, tensors):
        name, tensor = names.get_name(source_name, try_suffixes=(".weight", ".bias")), tensors[source_name]
        if name is None:
            raise bad_model(f"{tensor.file} holds {source_name}, which is no part of SmolVLM's image encoder")
        is_matrix = len(tensor.shape) == 2 and "embd" not in name and tensor.shape[1] % BLOCK_LENGTH == 0
        plan[name] = Planned(tensor, GGMLQuantizationType.Q8_0 if is_matrix else GGMLQuantizationType.F32)
    return plan


def write_gguf(writer: GGUFWriter, tensors: Mapping[str, Planned], target: Path, report: Report) -> None:
    """Write the metadata that `writer` holds, then the tensors."""
    total_bytes = sum(tensor.size_bytes for tensor in tensors.values())
    check_room(target.parent, total_bytes)
    progress = DownloadProgress("converted", total_bytes, report)
    for name, tensor in tensors.items():
        writer.add_tensor_info(name, tensor.source.shape, np.dtype(np.float32), tensor.size_bytes, tensor.stored_as)
    writer.write_header_to_file(target)
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors.values():
        writer.write_tensor_data(_encode(tensor))
        progress.advance(tensor.size_bytes)
    writer.close()


def _encode(tensor: Planned) -> NDArray[np.generic]:
    rows, *row_shape = tensor.source.shape
    step = tensor.rows_per_head or max(1, _VALUES_AT_ONCE // math.prod(row_shape))
    pieces = (tensor.source.read(start, start + step) for start in range(0, rows, step))
    if tensor.rows_per_head:
        pieces = (_interleave_halves(head) for head in pieces)
    return np.concatenate([gguf.quantize(piece, tensor.stored_as) for piece in pieces])


def _interleave_halves(head: NDArray[np.float32]) -> NDArray[np.float32]:
    """Reorder the rows of a head. Checkpoints pair row i with row i + n/2, and llama.cpp pairs adjacent rows."""
    return np.stack(np.split(head, 2), axis=1).reshape(head.shape)
