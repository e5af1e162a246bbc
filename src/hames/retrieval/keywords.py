"""Goes once its last caller has."""


def index_terms(text: str) -> str:
    return ""
