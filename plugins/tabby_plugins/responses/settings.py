"""The `response_store` section of config.yml."""

from typing import Annotated

from msgspec import Meta, Struct


class StoreSettings(Struct, frozen=True, kw_only=True):
    """Whether responses are stored, for how long, and in how much space."""

    enabled: bool = True
    max_age_days: Annotated[float, Meta(gt=0)] = 30
    max_megabytes: Annotated[float, Meta(ge=0.1)] = 1024  # for each API key

    @property
    def max_bytes(self) -> float:
        return self.max_megabytes * 2**20
