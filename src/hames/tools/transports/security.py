"""Puts a tool file's `credentials` and `auth` where an OpenAPI document's security schemes say."""

import base64
from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import quote, urlencode, urljoin

from hames.definitions.base import check_url
from hames.definitions.templates.engine import as_text
from hames.definitions.tools import OAuth
from hames.definitions.wording import unknown
from hames.journal.values import JsonObject
from hames.tools.transports.endpoints import HttpEndpoint


class Security:
    def __init__(self, schemes: Mapping[str, JsonObject], credentials: Mapping[str, str], auth: OAuth | None) -> None:
        if strange := credentials.keys() - schemes.keys():
            raise ValueError(f"credentials: {unknown('security scheme', min(strange), schemes)}")
        self._schemes = schemes
        self._credentials = credentials
        self._auth = auth

    def supplies(self, where: str, name: str) -> bool:
        """Whether a parameter is one of the credentials, which callers then neither see nor set."""
        places = [(self._schemes[each].get("in"), self._schemes[each].get("name", "")) for each in self._credentials]
        return any(place == where and wire_name.lower() == name.lower() for place, wire_name in places)

    def apply(self, endpoint: HttpEndpoint, requirements: list[JsonObject] | None) -> HttpEndpoint:
        """Meet the first of an operation's requirements that can be met. If it states none, send all that there is."""
        if requirements is None:
            names, needs_token = list(self._credentials), True
        else:
            met = next((each for each in requirements if each and all(map(self._can_meet, each))), {})
            names = [name for name in met if name in self._credentials]
            needs_token = len(names) < len(met) or (not met and any(requirements))
        for name in names:
            endpoint = _with_credential(endpoint, self._schemes[name], self._credentials[name])
        return (
            replace(endpoint, auth=self._with_token_url(self._auth, endpoint.url))
            if self._auth and needs_token
            else endpoint
        )

    def _can_meet(self, name: str) -> bool:
        return name in self._credentials or (self._auth is not None and _takes_bearer(self._schemes.get(name, {})))

    def _with_token_url(self, auth: OAuth, api_url: str) -> OAuth:
        if auth.token_url:
            return auth
        flows = (scheme.get("flows", {}).get("clientCredentials") for scheme in self._schemes.values())
        if not (flow := next(filter(None, flows), None)):
            raise ValueError("the document has no clientCredentials flow, so auth needs a token_url")
        return auth.model_copy(update={"token_url": check_url(urljoin(api_url, flow["tokenUrl"]))})


def _takes_bearer(scheme: JsonObject) -> bool:
    return scheme.get("type") in ("oauth2", "openIdConnect") or str(scheme.get("scheme")).lower() == "bearer"


def _with_credential(endpoint: HttpEndpoint, scheme: JsonObject, secret: str) -> HttpEndpoint:
    if scheme.get("in") == "query":
        pair = urlencode({scheme["name"]: secret}, quote_via=quote)
        return replace(endpoint, url=f"{endpoint.url}{'&' if '?' in endpoint.url else '?'}{pair}")
    if scheme.get("in") == "cookie":
        return replace(endpoint, cookies={**endpoint.cookies, scheme["name"]: secret})
    if scheme.get("in") == "header":
        name, value = scheme["name"], secret
    elif _takes_bearer(scheme):
        name, value = "Authorization", f"Bearer {secret}"
    elif str(scheme.get("scheme")).lower() == "basic":
        name, value = "Authorization", f"Basic {base64.b64encode(secret.encode()).decode()}"
    else:
        raise ValueError(f"a security scheme of type {scheme.get('scheme') or scheme.get('type')} is not supported")
    # A header's value is a template, and a secret must stay text.
    template = f"{{{{ {as_text([value])[1:-1]} }}}}" if "{" in value else value
    return replace(endpoint, headers={**endpoint.headers, name: template})
