"""Converts SmolLM2 (Llama's layout, with a byte-level vocabulary) to GGUF, and SmolVLM, which adds an eye to it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import MODEL_ARCH, GGMLQuantizationType, GGUFWriter, TokenType, get_tensor_name_map

from hames.definitions.local import Quantization
from hames.models.local.checkpoint import WEIGHTS, Tensor, bad_model, read_json, read_tensors
from hames.models.local.convert_vision import is_vision, write_projector
from hames.models.local.gguf_file import BLOCK_LENGTH, Planned, write_gguf
from hames.models.local.job import Report
from hames.models.local.sources import Fetch

MODEL_FILE = "model.gguf"


def convert(model: str, quantization: Quantization, report: Report, fetch: Fetch, target: Path) -> None:
    whole = read_json(fetch(["config.json"])["config.json"])
    sees = whole.get("model_type") == "idefics3"
    config = whole["text_config"] if sees else whole
    if config.get("model_type") != "llama" or config.get("rope_scaling"):
        raise bad_model(_unsupported(model))
    files = fetch(["tokenizer.json", "tokenizer_config.json", WEIGHTS])
    tokenizer = read_json(files["tokenizer.json"])
    if not _splits_like_smollm(tokenizer):
        raise bad_model(_unsupported(model))
    report(f"Converting {model} for llama.cpp ({quantization})")
    tensors = read_tensors(files[WEIGHTS])
    writer = GGUFWriter(None, "llama")
    writer.add_name(model)
    _add_shape(writer, config)
    _add_vocabulary(writer, tokenizer, read_json(files["tokenizer_config.json"]), config["vocab_size"])
    language = {name.replace("text_model.", ""): tensor for name, tensor in tensors.items() if not is_vision(name)}
    write_gguf(writer, _plan(language, config, quantization), target / MODEL_FILE, report)
    if sees:
        write_projector(whole, tensors, target, report)


def _unsupported(model: str) -> str:
    return (
        f"Hames converts only SmolLM2 and SmolVLM. For {model}, name a GGUF file: a path, or OWNER/REPOSITORY/FILE.gguf"
    )


def _splits_like_smollm(tokenizer: Any) -> bool:
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
    return [step["type"] for step in steps] == ["Digits", "ByteLevel"]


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


def _head_length(config: Any) -> int:
    return int(config["hidden_size"] // config["num_attention_heads"])


def _add_vocabulary(writer: GGUFWriter, tokenizer: Any, settings: Any, size: int) -> None:
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    texts = {number: text for text, number in ids.items()}
    kinds = dict.fromkeys(texts, TokenType.NORMAL) | {
        token["id"]: TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        for token in tokenizer["added_tokens"]
    }
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts.get(number, f"[PAD{number}]") for number in range(size)])
    writer.add_token_types([kinds.get(number, TokenType.UNUSED) for number in range(size)])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(ids[settings["bos_token"]])
    writer.add_eos_token_id(ids[settings["eos_token"]])
    writer.add_add_bos_token(False)
    if template := settings.get("chat_template"):
        writer.add_chat_template(template)


def _plan(tensors: Mapping[str, Tensor], config: Any, quantization: Quantization) -> dict[str, Planned]:
    names = get_tensor_name_map(MODEL_ARCH.LLAMA, config["num_hidden_layers"])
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
    if not name.startswith("blk."):  # the vocabulary's two tables lose most from rounding
        return GGMLQuantizationType.Q8_0
    return GGMLQuantizationType[quantization.upper()]
