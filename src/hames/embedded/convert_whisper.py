"""Converts a Whisper checkpoint for CTranslate2, whose own converter would need PyTorch."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ctranslate2.specs import WhisperSpec

from hames.embedded.checkpoint import WEIGHTS, Tensor, bad_model, read_json, read_tensors
from hames.embedded.job import Report
from hames.embedded.sources import Fetch

_COPIED = ("tokenizer.json", "preprocessor_config.json")


def convert(model: str, report: Report, fetch: Fetch, target: Path) -> None:
    config = read_json(fetch(["config.json"])["config.json"])
    if config.get("model_type") != "whisper":
        raise bad_model(f"{model} cannot transcribe: name a Whisper checkpoint, such as openai/whisper-base")
    files = fetch(["generation_config.json", *_COPIED, WEIGHTS])
    report(f"Converting {model} for CTranslate2")
    sizes = (config[f"{side}_{size}"] for side in ("encoder", "decoder") for size in ("layers", "attention_heads"))
    spec = WhisperSpec(*sizes)
    _Filler(read_tensors(files[WEIGHTS])).fill(spec)
    _describe_tokens(spec, read_json(files["tokenizer.json"]), read_json(files["generation_config.json"]))
    spec.validate()
    spec.optimize(quantization="int8")
    spec.save(str(target))
    for name in _COPIED:
        shutil.copyfile(files[name], target / name)


def _describe_tokens(spec: Any, tokenizer: Any, generation: Any) -> None:
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    spec.register_vocabulary(sorted(ids, key=ids.get))
    spec.config.suppress_ids = generation["suppress_tokens"]
    spec.config.suppress_ids_begin = generation["begin_suppress_tokens"]
    spec.config.lang_ids = sorted(generation.get("lang_to_id", {}).values())
    spec.config.alignment_heads = generation.get("alignment_heads", [])


class _Filler:
    """Copies each tensor of the checkpoint to its place in CTranslate2's model specification."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}

    def fill(self, spec: Any) -> None:
        self._linear(spec.encoder.conv1, "encoder.conv1")
        self._linear(spec.encoder.conv2, "encoder.conv2")
        spec.decoder.embeddings.weight = spec.decoder.projection.weight = self._read("decoder.embed_tokens.weight")
        for side, stack in (("encoder", spec.encoder), ("decoder", spec.decoder)):
            stack.position_encodings.encodings = self._read(f"{side}.embed_positions.weight")
            self._norm(stack.layer_norm, f"{side}.layer_norm")
            for number, layer in enumerate(stack.layer):
                name = f"{side}.layers.{number}"
                self._attention(layer.self_attention, f"{name}.self_attn", fused=("qkv",))
                if side == "decoder":
                    self._attention(layer.attention, f"{name}.encoder_attn", fused=("q", "kv"))
                self._norm(layer.ffn.layer_norm, f"{name}.final_layer_norm")
                self._linear(layer.ffn.linear_0, f"{name}.fc1")
                self._linear(layer.ffn.linear_1, f"{name}.fc2")

    def _attention(self, attention: Any, name: str, fused: tuple[str, ...]) -> None:
        self._norm(attention.layer_norm, f"{name}_layer_norm")
        for linear, letters in zip(attention.linear[:-1], fused, strict=True):
            self._linear(linear, *(f"{name}.{letter}_proj" for letter in letters))
        self._linear(attention.linear[-1], f"{name}.out_proj")

    def _linear(self, linear: Any, *names: str) -> None:
        weights = [self._read(f"{name}.weight") for name in names]
        biases = [  # Key projections have no bias.
            self._read(f"{name}.bias") if f"{name}.bias" in self._tensors else np.zeros(len(weight), np.float32)
            for name, weight in zip(names, weights, strict=True)
        ]
        linear.weight, linear.bias = np.concatenate(weights), np.concatenate(biases)

    def _norm(self, norm: Any, name: str) -> None:
        norm.gamma, norm.beta = self._read(f"{name}.weight"), self._read(f"{name}.bias")

    def _read(self, name: str) -> Any:
        return self._tensors[name].read()
