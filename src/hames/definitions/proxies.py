"""The proxy that the environment names for a URL."""

from urllib.parse import urlsplit


def proxy_for(url: str) -> str | None:
    """aiohttp's own lookup runs in a thread for every request, and also sends the passwords in ~/.netrc."""
    import urllib.request

    parts, proxies = urlsplit(url), urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
