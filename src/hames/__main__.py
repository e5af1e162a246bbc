import sys
from pathlib import Path

from hames.cli import main

# `python -m` puts the current folder first, where a project's `agents` package would hide the OpenAI Agents SDK.
if sys.path[0] == str(Path.cwd()):
    sys.path.append(sys.path.pop(0))
main()
