"""The base class of the models that are read from settings files."""

from pydantic import BaseModel, ConfigDict


class StrictModel(BaseModel):
    """A frozen model that rejects unknown keys."""

    # Each validator is built on first use, because `check` needs few of them and must start quickly.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
