"""Serves a language model with the llama-server that xllamacpp embeds."""

import re
import threading
from functools import partial
from pathlib import Path
from typing import Any

import xllamacpp

from hames.embedded.checkpoint import bad_model
from hames.embedded.convert_llama import MODEL_FILE, PROJECTOR_FILE, convert
from hames.embedded.job import Job, Report
from hames.embedded.sources import converted, find_file
from hames.embedded.web import HOST, secret_prefix

_PROMPT_CACHE_MIB = 512  # The default in llama.cpp is 8 GiB.
_ERRORS_ONLY = 1
_SPECULATION = {
    "ngram": xllamacpp.common_speculative_type.COMMON_SPECULATIVE_TYPE_NGRAM_SIMPLE,
    "draft": xllamacpp.common_speculative_type.COMMON_SPECULATIVE_TYPE_DRAFT_SIMPLE,
}


def serve(job: Job, report: Report, announce: Report) -> None:
    params, options = _params(job), job.options
    model = _find_gguf(job.model, job, report)
    params.model.path = str(model)
    if options.projector:
        params.mmproj.path = str(_find_gguf(options.projector, job, report))
    elif model.name == MODEL_FILE and model.with_name(PROJECTOR_FILE).exists():
        params.mmproj.path = str(model.with_name(PROJECTOR_FILE))
    if options.speculative:
        params.speculative.types = [_SPECULATION[options.speculative]]
    if options.draft:
        params.speculative.draft.mparams.path = str(_find_gguf(options.draft, job, report))
    try:
        server = xllamacpp.Server(params)
    except RuntimeError:
        # The exception has no details. The cause is at the end of the log, which the parent process reports.
        raise SystemExit(1) from None
    announce(f"{server.listening_address}{params.api_prefix}/v1")
    threading.Event().wait()


def _params(job: Job) -> Any:
    params = xllamacpp.CommonParams()
    params.hostnames = [HOST]
    params.api_prefix = secret_prefix()
    params.model_alias = {job.model}
    params.ui = params.endpoint_slots = params.warmup = False
    params.verbosity = _ERRORS_ONLY
    params.cache_ram_mib = _PROMPT_CACHE_MIB
    params.n_parallel = job.options.parallel
    params.n_ctx = job.context_window * job.options.parallel
    # Keep speculative drafts short, because checking a wrong draft is expensive on a CPU.
    params.speculative.ngram_simple.size_n, params.speculative.ngram_simple.size_m = 3, 8
    for model in (params, params.speculative.draft):
        for cpu in (model.cpuparams, model.cpuparams_batch):
            cpu.n_threads, cpu.poll = job.threads, 0
    return params


def _find_gguf(model: str, job: Job, report: Report) -> Path:
    if not model.lower().endswith(".gguf") and not (job.folder / Path(model).expanduser()).is_file():
        form = job.options.quantization
        return converted(model, job.folder, form, report, partial(convert, model, form, report)) / MODEL_FILE
    path = find_file(model, job.folder, report, _later_parts)
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise bad_model(f"{path} is not a GGUF file")
    return path


def _later_parts(name: str) -> list[str]:
    """A large model is published as NAME-00001-of-00003.gguf and so on."""
    split = re.fullmatch(r"(.+)-00001-of-(\d{5})\.gguf", name)
    return [f"{split[1]}-{part:05}-of-{split[2]}.gguf" for part in range(2, int(split[2]) + 1)] if split else []
