"""A model hub on 127.0.0.1 that can stall or damage a download, and a tiny checkpoint to put on it."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from gguf.vocab import bytes_to_unicode


class Hub:
    def __init__(self):
        self.files = {}
        self.requests = []  # (method, "owner/repository/file", first byte)
        self.damaged = set()
        self.stall_after = {}
        self.release = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repo, files):
        self.files |= {f"{repo}/{name}": data for name, data in files.items()}

    def downloads(self, name):
        """The first byte of each download of a file."""
        return [start for method, path, start in self.requests if method == "GET" and path.endswith(name)]

    def close(self):
        self.release.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer_head()

    def do_GET(self):
        hub, (name, body) = self.server.hub, self._answer_head()
        if name in hub.damaged:
            body = bytes(len(body))
        cut = hub.stall_after.pop(name, len(body))
        self.wfile.write(body[:cut])
        if cut < len(body):
            hub.release.wait()
            self.wfile.write(body[cut:])

    def _answer_head(self):
        hub, name = self.server.hub, self.path[1:].replace("/resolve/main/", "/")
        start = int(re.sub(r"\D", "", self.headers.get("Range", "0")))
        hub.requests.append((self.command, name, start))
        data = hub.files.get(name, b"")
        self.send_response(404 if name not in hub.files else 206 if start else 200)
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("Content-Length", str(len(data) - start))
        self.end_headers()
        return name, data[start:]

    def log_message(self, *_):
        pass


def safetensors(tensors):
    header, offset = {}, 0
    for name, values in tensors.items():
        header[name] = {"dtype": "F32", "shape": values.shape, "data_offsets": [offset, offset + values.nbytes]}
        offset += values.nbytes
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + b"".join(values.tobytes() for values in tensors.values())


def tiny_checkpoint(width=64, inner=64):
    """The files of a one-layer model with random weights, which llama.cpp loads and runs."""
    special = ["<|im_start|>", "<|im_end|>"]
    tokens = [*special, *bytes_to_unicode().values(), "ab"]
    shapes = {
        "model.embed_tokens": (len(tokens), width),
        "model.norm": (width,),
        **{f"model.layers.0.{name}_layernorm": (width,) for name in ("input", "post_attention")},
        **{f"model.layers.0.self_attn.{name}_proj": (width, width) for name in "qkvo"},
        **{f"model.layers.0.mlp.{name}_proj": (inner, width) for name in ("gate", "up")},
        "model.layers.0.mlp.down_proj": (width, inner),
    }
    random = np.random.default_rng(0)
    documents = {
        "config.json": {
            "model_type": "llama",
            "vocab_size": len(tokens),
            "max_position_embeddings": 512,
            "num_hidden_layers": 1,
            "hidden_size": width,
            "intermediate_size": inner,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000,
        },
        "tokenizer.json": {
            "pre_tokenizer": {"pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel"}]},
            "added_tokens": [{"id": number, "content": text, "special": True} for number, text in enumerate(special)],
            "model": {"vocab": {text: number for number, text in enumerate(tokens)}, "merges": ["a b"]},
        },
        "tokenizer_config.json": {"bos_token": special[0], "eos_token": special[1]},
    }
    weights = {f"{name}.weight": random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    files = {name: json.dumps(document).encode() for name, document in documents.items()}
    return files | {"model.safetensors": safetensors(weights)}
