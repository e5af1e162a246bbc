"""A library of reports: the Markdown files in the project's `library` folder."""

from pathlib import Path

import hames

LIBRARY = Path(__file__).parent.parent / "library"


@hames.tool(effect="read")
def list_documents() -> dict[str, str]:
    """The library's documents, each with its title."""
    return {name: text.partition("\n")[0].removeprefix("# ") for name, text in _documents().items()}


@hames.tool(effect="read")
def read_document(name: str) -> str:
    """The text of one document."""
    documents = _documents()
    if name not in documents:
        raise hames.ToolError(f"there is no document {name!r}; there are {', '.join(documents)}")
    return documents[name]


def _documents() -> dict[str, str]:
    return {path.stem: path.read_text("utf-8-sig") for path in sorted(LIBRARY.glob("*.md"))}
