"""How to reach an OpenAI-style server, whether for chat, audio or embeddings."""

import os
import urllib.request

from yarl import URL

from hames.definitions.models import ModelSpec

OPENAI_URL = "https://api.openai.com/v1"
CHAT_PATH = "/chat/completions"


def endpoint(base_url: str | None, path: str) -> URL:
    """A `base_url` may have a query, and may be given as the whole URL for chat."""
    base = URL(base_url or OPENAI_URL)
    return base.with_path(base.raw_path.rstrip("/").removesuffix(CHAT_PATH) + path, encoded=True, keep_query=True)


def headers_for(spec: ModelSpec) -> dict[str, str]:
    """A key from the environment goes to OpenAI alone."""
    is_openai = spec.base_url is None and spec.provider != "local"
    key = spec.api_key or (is_openai and os.environ.get("OPENAI_API_KEY", "").strip())
    own = {"User-Agent": "hames"} | ({"Authorization": f"Bearer {key}"} if key else {})
    return own | {name.title(): value for name, value in spec.headers.items()}


def proxy_for(url: URL) -> URL | None:
    """aiohttp's own lookup costs every request a trip to a thread."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(url.host_port_subcomponent or ""):
        return None
    return URL(proxy if "://" in proxy else f"http://{proxy}")
