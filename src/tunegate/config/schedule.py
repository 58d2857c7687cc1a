"""The `schedule` section of the pipeline file."""

from datetime import datetime
from typing import Annotated, Any
from zoneinfo import available_timezones

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, model_validator

from tunegate.config.problems import refusal, suggest
from tunegate.core.strict import StrictModel

CRON_ALIASES = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}


def _cron(text: str) -> str:
    cron = CRON_ALIASES.get(text.strip().lower(), " ".join(text.split()))
    remedy = 'Write minute, hour, day, month and weekday, in quotes: "0 3 * * 1" is Mondays at 03:00.'
    # Programs disagree on whether a sixth field comes first or last.
    if len(cron.split()) != 5:
        raise refusal(f"It has {len(cron.split())} fields, and needs 5.", remedy)
    try:
        next(CronSim(cron, datetime.now()))
    except (CronSimError, StopIteration) as error:
        raise refusal(f"{str(error) or 'No date fits it'}.", remedy) from None
    return cron


def _timezone(name: str) -> str:
    known = {zone.lower(): zone for zone in available_timezones()}
    if (zone := known.get(name.strip().lower().replace(" ", "_"))) is None:
        raise refusal("That is not the name of a time zone.", suggest(name, known.values()))
    return zone


class Schedule(StrictModel):
    cron: Annotated[str, AfterValidator(_cron)]
    timezone: Annotated[str, AfterValidator(_timezone)] = "UTC"

    @model_validator(mode="before")
    @classmethod
    def _cron_alone(cls, value: Any) -> Any:
        return {"cron": value} if isinstance(value, str) else value
