from html.parser import HTMLParser

import hames

MAX_CHARS = 1500  # a small model reads slowly, and news gives its gist first
UNREAD = ("head", "script", "style", "nav", "footer")


class TextReader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.words: list[str] = []
        self.skipping: str | None = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "body":  # </head> is optional
            self.skipping = None
        elif self.skipping is None and tag in UNREAD:
            self.skipping = tag

    def handle_endtag(self, tag: str) -> None:
        if tag == self.skipping:
            self.skipping = None

    def handle_data(self, data: str) -> None:
        if self.skipping is None:
            self.words += data.split()


@hames.tool(effect="read")
def page_text(html: str) -> str:
    """The start of a page's text, without its markup and menus."""
    reader = TextReader()
    reader.feed(html)
    reader.close()
    return " ".join(reader.words)[:MAX_CHARS]
