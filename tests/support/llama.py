"""A real llama.cpp server on a model small enough for tests. It speaks the protocol well and says little of sense."""

import asyncio
from pathlib import Path

import pytest

from hames.definitions.models import ModelSpec
from hames.embedded.processes import EmbeddedModels

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_ENTRY = {"provider": "local", "model": SMALL_MODEL, "local": {"quantization": "q8_0"}}
SMALL_TOML = f'[models.default]\nprovider = "local"\nmodel = "{SMALL_MODEL}"\nlocal.quantization = "q8_0"\n'


@pytest.fixture(scope="session")
def llama_url():
    """The server's base URL, for an entry with `provider = "openai"`. Mark the test `heavy`."""
    pytest.importorskip("xllamacpp", reason="the 'local' extra is not installed")
    models = EmbeddedModels()
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        yield runner.run(models.endpoint(ModelSpec.model_validate(SMALL_ENTRY), Path()))
        runner.run(models.close())
