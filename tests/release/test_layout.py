"""The rules of the layout that import-linter cannot state."""

import graphlib
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import grimp

import hames

SOURCE = Path(hames.__file__).parent
MODULES = [path.relative_to(SOURCE) for path in SOURCE.rglob("*.py") if "examples" not in path.parts]
MAX_MODULES_IN_A_FOLDER = 20


def test_no_folder_is_a_heap():
    sizes = Counter(path.parent.as_posix() for path in MODULES)
    assert {folder for folder, size in sizes.items() if size > MAX_MODULES_IN_A_FOLDER} == {"cli/commands"}


def test_no_imports_go_in_a_circle():
    """Imports inside functions, and those for type checkers, count too."""
    graph = grimp.build_graph("hames", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(graph.modules)


def test_all_sql_is_in_the_store():
    sql = re.compile(r"\b(SELECT .* FROM|INSERT INTO|DELETE FROM|UPDATE \w+ SET)\b")
    assert {path.parts[0] for path in MODULES if sql.search((SOURCE / path).read_text())} == {"store"}


def test_the_usual_import_leaves_out_the_slow_libraries():
    program = "import sys; from hames import Runtime, Agent, Model; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert {"aiohttp", "ruamel.yaml", "fastapi", "numpy", "rich", "markdown_it"}.isdisjoint(loaded)
