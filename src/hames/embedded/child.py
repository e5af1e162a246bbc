"""The entry point of an embedded model's process. It takes a job as its argument and reports in JSON lines."""

import importlib
import json
import os
import sys
import threading
from typing import IO

from hames.embedded.job import Job
from hames.errors import HamesError, StepError
from hames.extras import needs_extra

# For each service: its module, the extra that it needs, and its name in the error for a missing extra.
_SERVERS = {
    "chat": ("llama", "local", "An embedded model"),
    "transcription": ("whisper", "media", "Embedded transcription"),
    "speech": ("piper", "piper", "Embedded speech"),
    "embedding": ("embedding", "memory", "An embedded embedding model"),
}


def main() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    parent = _take_stdout()

    def tell(**message: str | bool) -> None:
        print(json.dumps(message), file=parent, flush=True)

    job = Job.model_validate_json(sys.argv[1])
    module, extra, purpose = _SERVERS[job.service]
    try:
        with needs_extra(extra, purpose):
            server = importlib.import_module(f"hames.embedded.{module}")
        server.serve(job, lambda line: tell(progress=line), lambda url: tell(url=url))
    except HamesError as error:
        tell(error=error.message, code=error.code, retryable=isinstance(error, StepError) and error.retryable)


def _take_stdout() -> IO[str]:
    """Keep standard output for the parent's messages, and send what native libraries print there to the log."""
    parent = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return parent


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main()
