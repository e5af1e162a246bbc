"""The process of one embedded model. It is given a job as its argument, and answers in lines of JSON."""

import json
import os
import sys
import threading
from typing import IO

from hames.errors import HamesError, StepError
from hames.extras import needs_extra
from hames.models.local.job import Job


def main() -> None:
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    parent = _take_stdout()

    def tell(**message: str | bool) -> None:
        print(json.dumps(message), file=parent, flush=True)

    job = Job.model_validate_json(sys.argv[1])
    try:
        with needs_extra("local", "An embedded model"):
            from hames.models.local.llama import serve

        with serve(job, lambda line: tell(progress=line)) as url:
            tell(url=url)
            threading.Event().wait()
    except HamesError as error:
        tell(error=error.message, code=error.code, retryable=isinstance(error, StepError) and error.retryable)


def _take_stdout() -> IO[str]:
    """Keep standard output for the parent's messages, and send what native libraries print there to the log."""
    parent = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return parent


def _leave_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main()
