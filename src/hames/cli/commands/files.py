"""List, fetch, add and delete the files of an agent's workspace."""

import posixpath
from pathlib import Path
from typing import Annotated

import typer

from hames.cli.command import Invocation, client_command
from hames.cli.files import make_folder, read_file
from hames.cli.terminal import counted, table
from hames.errors import NotFound, UsageError
from hames.journal.values import JsonObject
from hames.runs.interface import Runs

app = typer.Typer()

OfRun = Annotated[str | None, typer.Option("--run", metavar="RUN", help="The workspace as this run left it.")]
OfThread = Annotated[str | None, typer.Option("--thread", metavar="T", help="The workspace of this conversation.")]
ToThread = Annotated[str, typer.Option("--thread", metavar="T", help="The workspace of this conversation.")]


@app.command("list")
@client_command
async def list_files(call: Invocation, run: OfRun = None, thread: OfThread = None) -> None:
    """List the files, with their sizes in bytes."""
    async with call.runs() as runs:
        files = await _files(runs, run, thread)
    rows = [(path, f"{file['size']:,}") for path, file in files.items()]
    call.terminal.result(files, table([("PATH", "SIZE"), *rows]) if files else "")
    if not files:
        call.terminal.note("The workspace has no files.")


@app.command()
@client_command
async def get(
    call: Invocation,
    paths: Annotated[list[str] | None, typer.Argument(metavar="[PATH]...", help="By default, every file.")] = None,
    run: OfRun = None,
    thread: OfThread = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to save them.")] = Path("workspace"),
    force: Annotated[bool, typer.Option("--force", help="Replace files that are there and differ.")] = False,
) -> None:
    """Save files under their paths in a folder."""
    async with call.runs() as runs:
        files = await _files(runs, run, thread)
        if missing := [path for path in paths or () if path not in files]:
            raise NotFound(f"the workspace has no file {missing[0]!r}")
        make_folder(out)
        for path in paths or files:
            _save(
                out, path, await (runs.workspaces.read(thread, path) if thread else runs.download(files[path])), force
            )
    saved = [str(out / path) for path in paths or files]
    call.terminal.result(saved, f"Saved {counted(len(saved), 'file')} to the folder {out.absolute()}.")


@app.command()
@client_command
async def put(
    call: Invocation,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Files on this machine.")],
    thread: ToThread,
    folder: Annotated[str, typer.Option("--to", metavar="FOLDER", help="A folder of the workspace.")] = "",
) -> None:
    """Add files, or replace those of the same names. A new thread becomes --user's."""
    contents = {posixpath.join(folder, file.name): file.data for file in map(read_file, files)}
    if len(contents) < len(files):
        raise UsageError("two of the files have the same name; put them into different folders with --to")
    async with call.runs() if call.url else call.local_runs(makes_store=True) as runs:
        for path, data in contents.items():
            await runs.workspaces.write(thread, path, data)
    call.terminal.result(list(contents), f"Added {counted(len(contents), 'file')} to thread {thread}.")


@app.command()
@client_command
async def delete(
    call: Invocation, path: Annotated[str, typer.Argument(metavar="PATH", help="Its path.")], thread: ToThread
) -> None:
    """Take a file out of the workspace. Earlier turns keep it until they are erased."""
    async with call.runs() as runs:
        await runs.workspaces.write(thread, path, None)
    call.terminal.result({"path": path}, f"Deleted {path}.")


async def _files(runs: Runs, run: str | None, thread: str | None) -> dict[str, JsonObject]:
    if (run is None) == (thread is None):
        raise UsageError("give either --run or --thread")
    return await (runs.workspaces.of_run(run) if run else runs.workspaces.of_thread(thread or ""))


def _save(folder: Path, path: str, data: bytes, force: bool) -> None:
    """A model chose the path, so it may neither leave the folder, through a link either, nor replace a file unasked."""
    target = folder / path
    try:
        if not target.resolve().is_relative_to(folder.resolve()):
            raise UsageError(f"{target} leads out of {folder}")
        if not force and target.exists() and target.read_bytes() != data:
            raise UsageError(f"{target} exists and differs; choose another --out, or give --force")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(data)
    except OSError as error:
        raise UsageError(f"cannot write {target}: {error.strerror}") from None
