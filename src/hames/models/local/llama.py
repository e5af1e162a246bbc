"""Serves a language model with the llama-server that xllamacpp embeds."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import xllamacpp

from hames.models.local.checkpoint import bad_model
from hames.models.local.convert_llama import MODEL_FILE, convert
from hames.models.local.job import Job, Report
from hames.models.local.sources import converted, find_file

_MAX_DEFAULT_THREADS = 8
_PROMPT_CACHE_MIB = 512  # llama.cpp's default is 8 GiB
_ERRORS_ONLY = 1


@contextmanager
def serve(job: Job, report: Report) -> Iterator[str]:
    params = _params(job)
    params.model.path = str(_find_gguf(job.model, job, report))
    try:
        server = xllamacpp.Server(params)
    except RuntimeError:
        # The exception says nothing. The cause is at the end of the log, which the parent reports.
        raise SystemExit(1) from None
    yield f"{server.listening_address}{params.api_prefix}/v1"


def _params(job: Job) -> Any:
    params = xllamacpp.CommonParams()
    params.hostnames = ["127.0.0.1"]
    params.model_alias = {job.model}
    # Other users of the machine, and pages in its browser, can reach the port. They cannot guess the path.
    params.api_prefix = f"/{secrets.token_hex(16)}"
    params.ui = params.endpoint_slots = params.warmup = False
    params.verbosity = _ERRORS_ONLY
    params.cache_ram_mib = _PROMPT_CACHE_MIB
    params.n_parallel = job.options.parallel
    params.n_ctx = job.context_window * job.options.parallel
    for cpu in (params.cpuparams, params.cpuparams_batch):
        cpu.n_threads = job.options.threads or _default_threads()
        cpu.poll = 0
    return params


def _default_threads() -> int:
    """Threads wait for each other at every layer, so one that has to share its core slows them all."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores // 2, _MAX_DEFAULT_THREADS))


def _find_gguf(model: str, job: Job, report: Report) -> Path:
    if not model.lower().endswith(".gguf") and not (job.folder / Path(model).expanduser()).is_file():
        quantization = job.options.quantization
        return (
            converted(model, job.folder, quantization, report, partial(convert, model, quantization, report))
            / MODEL_FILE
        )
    path = find_file(model, job.folder, report, _later_parts)
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise bad_model(f"{path} is not a GGUF file")
    return path


def _later_parts(name: str) -> list[str]:
    """A large model is published as NAME-00001-of-00003.gguf and so on."""
    split = re.fullmatch(r"(.+)-00001-of-(\d{5})\.gguf", name)
    return [f"{split[1]}-{part:05}-of-{split[2]}.gguf" for part in range(2, int(split[2]) + 1)] if split else []
