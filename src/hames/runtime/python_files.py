"""Imports a project's Python files, to find the workflows, agents, tools and hooks that they define."""

import hashlib
import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from hames.errors import HamesError, Problem
from hames.runtime.objects import PythonObjects


def import_files(folder: Path, files: Sequence[Path]) -> tuple[PythonObjects, list[Problem]]:
    """The objects at the top level of each file, and a problem for each file that cannot be imported."""
    objects, problems = PythonObjects(), []
    if files and str(folder) not in sys.path:
        sys.path.append(str(folder))
    package = _package_for(folder, files)
    for file in files:
        name = ".".join((package, *file.relative_to(folder).with_suffix("").parts))
        try:
            objects.add(list(vars(sys.modules.get(name) or _execute(name, file)).values()))
        except (Exception, SystemExit) as error:
            problems.append(_describe(error, file, folder))
    return objects, problems


def _package_for(folder: Path, files: Sequence[Path]) -> str:
    """A package over the folder, so that relative imports work. An edit gives a new one, which imports afresh."""
    digest = hashlib.sha256(bytes(folder))
    for file in files:
        digest.update(file.read_bytes())
    name = f"hames_project_{digest.hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[name] = importlib.util.module_from_spec(spec)
    return name


def _execute(name: str, file: Path) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__package__ = str(file), name.rpartition(".")[0]
    try:
        # Compiled here, since cached bytecode misses an edit of the same length within one second.
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _describe(error: BaseException, file: Path, folder: Path) -> Problem:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    message = error.message if isinstance(error, HamesError) else f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError) and error.filename == str(file):
        lines, message = [error.lineno], f"SyntaxError: {error.msg}"
    return Problem(file.relative_to(folder).as_posix(), f"line {lines[-1]}" if lines else "", message)
