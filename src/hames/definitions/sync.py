"""The `[sync]` table of hames.toml."""

from pydantic import Field

from hames.definitions.base import Duration, Spec
from hames.definitions.tools import Url


class SyncSettings(Spec):
    url: Url = Field(description="The central server")
    key: str | None = Field(None, repr=False, description="A key with runs:sync; by default HAMES_KEY")
    tenant: str = Field("default", description="The tenant of this store whose runs are sent")
    interval: Duration = Field(30, gt=0, description="How often a worker sends what has finished")
