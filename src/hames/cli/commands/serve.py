"""Serve the HTTP API and the console, and advance runs."""

from typing import Annotated

import typer

from hames.cli.command import Invocation, command

WorkersOption = Annotated[int | None, typer.Option(min=1, max=256, metavar="N", help="Processes; by default one.")]


@command
def main(
    call: Invocation,
    host: Annotated[str | None, typer.Option(metavar="H", help="By default 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, metavar="P", help="By default 8700.")] = None,
    workers: WorkersOption = None,
) -> int:
    from hames.definitions.settings import load_settings
    from hames.server.supervisor import listen, run_processes

    settings = load_settings(call.folder).server
    listener = listen(host or settings.host, settings.port if port is None else port)
    address, port = listener.getsockname()[:2]
    url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"

    def announce(key: str | None) -> None:
        lines = [f"Serving on {url}", f"Console: {url}/"]
        if key:
            lines[1:] = [f"Admin key, shown only this once: {key}", f"Console: {url}/#key={key}"]
        call.terminal.result({"url": url, "key": key}, "\n".join(lines))

    return run_processes(call.folder, listener, workers or settings.workers, announce)
