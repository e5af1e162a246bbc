"""Starts, watches and stops the processes of embedded models.

A separate process keeps a crash in native code away from the runs, and lets a download or conversion be stopped.
"""

import asyncio
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import IO

from hames.definitions.models import ModelSpec
from hames.embedded.job import Job, Report, Service
from hames.errors import ModelError
from hames.kernel.scope import Scope
from hames.slots import FairSlots

_LOG_TAIL_LINES = 10
_ENVIRONMENT = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Threads that busy-wait for each other make generation very slow when the CPU is shared.
    "OMP_WAIT_POLICY": "passive",
}


def _to_stderr(line: str) -> None:
    erase_status_line = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(erase_status_line + line, file=sys.stderr, flush=True)


class EmbeddedModels:
    """The embedded models of one process. `report` is given each line of download and conversion progress."""

    def __init__(self, report: Report = _to_stderr) -> None:
        self._report = report
        self._processes: dict[Job, _ModelProcess] = {}
        self._slots: dict[str, FairSlots] = {}

    async def endpoint(self, spec: ModelSpec, folder: Path, service: Service = "chat") -> str:
        """Return the model's base URL once it is fetched, converted and loaded. A dead process is restarted."""
        job = Job(
            service=service, model=spec.model, folder=folder.resolve(), context_window=spec.window, options=spec.local
        )
        if job not in self._processes or self._processes[job].has_ended:
            self._processes[job] = _ModelProcess(job, self._report)
        return await self._processes[job].url()

    def slot(self, scope: Scope, spec: ModelSpec) -> Callable[[], contextlib.AbstractAsyncContextManager[None]] | None:
        """Return a step's `slot`. Inference counts as `cpu` work, but holds no core while it waits for its model."""
        if spec.provider != "local":
            return None

        @contextlib.asynccontextmanager
        async def hold() -> AsyncIterator[None]:
            # In a `cpu` scope the kernel takes the core itself, right after this.
            tenant, cores = scope.run.record.tenant, scope.run.host.cpu_slots
            core = contextlib.nullcontext() if scope.resource_type == "cpu" else cores.held_by(tenant)
            async with self._slots.setdefault(spec.model, FairSlots(spec.local.parallel)).held_by(tenant), core:
                yield

        return hold

    async def close(self) -> None:
        processes, self._processes = self._processes, {}
        await asyncio.gather(*(process.stop() for process in processes.values()))


class _ModelProcess:
    def __init__(self, job: Job, report: Report) -> None:
        self._job = job
        self._report = report
        self._settled = asyncio.Event()
        self._url: str | None = None
        self._failure: ModelError | None = None
        # The process has its own task, so that a cancelled caller does not stop the download for the others.
        self._task = asyncio.create_task(self._supervise())
        self._task.add_done_callback(lambda _: self._settled.set())

    @property
    def has_ended(self) -> bool:
        return self._task.done()

    async def url(self) -> str:
        await self._settled.wait()
        if self._url is not None:
            return self._url
        failure = self._failure or self._unavailable("it was stopped")
        # Each caller gets an error of its own, since the kernel writes a step's path into it.
        raise ModelError(failure.message, code=failure.code, retryable=failure.retryable)

    async def stop(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _supervise(self) -> None:
        try:
            with tempfile.TemporaryFile() as log:
                status = await self._run(log)
                self._failure = self._failure or self._unavailable(f"it exited with status {status}\n{_tail(log)}")
        except OSError as error:
            self._failure = self._unavailable(str(error))

    async def _run(self, log: IO[bytes]) -> int:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "hames.embedded.child", self._job.model_dump_json()),
            stdin=asyncio.subprocess.PIPE,  # The child exits when this closes, so it never outlives its parent.
            stdout=asyncio.subprocess.PIPE,
            stderr=log,
            env=_ENVIRONMENT | {"OPENBLAS_NUM_THREADS": str(self._job.threads)} | os.environ,
            start_new_session=True,
        )
        assert process.stdout is not None
        try:
            async for line in process.stdout:
                self._handle_message(line)
            return await process.wait()
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
            await process.communicate()

    def _handle_message(self, line: bytes) -> None:
        match json.loads(line):
            case {"progress": text}:
                self._report(text)
            case {"url": url}:
                self._url = url
                self._settled.set()
            case {"error": message, "code": code, "retryable": retryable}:
                self._failure = ModelError(message, code=code, retryable=retryable)

    def _unavailable(self, cause: str) -> ModelError:
        return ModelError(f"the model {self._job.model} could not be loaded: {cause.strip()}", code="model_unavailable")


def _tail(log: IO[bytes]) -> str:
    log.seek(0)
    return "\n".join(log.read().decode(errors="replace").splitlines()[-_LOG_TAIL_LINES:])
