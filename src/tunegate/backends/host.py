"""The protocols of serving. A `Host` is where servers run, and a `ServingEngine` is what runs there.

The third job, the `History` of releases, is in `store.releases`.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from tunegate.config.pipeline import Serve
from tunegate.engines.client.completions import Reply
from tunegate.engines.plan import Hardware, ServingPlan, instances
from tunegate.stages.data.read.captured import Captured
from tunegate.stages.serve.probes import Probe, SmokePlan
from tunegate.store.evidence import Evidence
from tunegate.store.receipts import Receipt
from tunegate.store.releases import History, Release
from tunegate.store.runs import Endpoint, RunRecord

RECENT_RUNS = 5

Body = dict[str, Any]
"""The JSON body of one request to an endpoint."""


@dataclass(frozen=True)
class NewRelease:
    run_id: str
    model: str
    """The folder or S3 prefix that the gates judged."""
    receipt: Receipt
    example_request: Body
    release_key: str | None = None
    training_key: str | None = None
    weights: str | None = None
    scores: dict[str, float] = field(default_factory=dict)
    evidence: Evidence | None = None
    count: int | None = None
    """The number of instances, if it is not the one in the settings."""


@dataclass
class Status:
    """A pipeline's endpoints, billing and runs on one back end. The dictionaries go into `status --json` unchanged."""

    endpoints: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    """A description of where each endpoint is, paired with the endpoint's details."""
    billing: list[dict[str, Any]] = field(default_factory=list)
    runs: list[tuple[RunRecord, str | None]] = field(default_factory=list)
    """The recent runs that the back end has stored, each with the place of its report."""


@dataclass(frozen=True)
class Removal:
    """A description of what `Host.remove` would do, for the user to confirm."""

    action: str
    resources: Sequence[str] = ()


@dataclass(frozen=True)
class HostTraits:
    is_rented: bool
    """Whether releases run on the instance type that they were planned for, and not from this machine's disk."""
    answer_seconds: int | None = None
    """How long one answer may take, if the host has a limit."""


class ServingEngine(Protocol):
    """How a release's engine is launched and spoken to. It knows nothing of other releases."""

    follows_plan: bool
    """Whether it is the engine that the plan names, and so has that one's limits, tool parser and request options."""
    needs_causal_model: bool
    """Whether the model must be a causal language model that transformers knows."""

    def target(self, serve: Serve) -> tuple[str, Hardware]:
        """Return the engine version, or `auto`, and the hardware to judge for. Raise if these cannot serve."""

    def launch_plan(self, plan: ServingPlan, name: str, *, chat: bool) -> ServingPlan:
        """Add what it takes to launch the named pipeline's plan, such as an image, so that the gates judge that too."""

    def request_body(self, plan: ServingPlan, smoke: SmokePlan, probe: Probe) -> Body:
        """Put a probe into the form that this engine takes."""

    def ask(self, address: str, body: Body) -> Reply:
        """Send one request. A failure of the model is a reply, and is not raised."""

    def stream(self, address: str, body: Body) -> Iterator[bytes]:
        """Send one request, and yield its answer as it comes. Any failure raises StreamFailed."""


class ReleaseSteps(Protocol[Release]):
    """The steps of a release on one host, which `release.py` calls in order. The caller holds the pipeline's lock.

    Each step is recorded before it is taken, so that `undo` works from any point, even in another process.
    """

    name: str

    @property
    def history(self) -> History[Release]:
        """Return the pipeline's releases on this host, which are read when they are first needed."""

    def digest(self, model: str) -> str:
        """Return the present digest of a model's files, in the form that receipts use."""

    def register(self, new: NewRelease) -> Release:
        """Record a release as a candidate. Nothing is started yet."""

    def start_candidate(self, release: Release, new: NewRelease) -> str | None:
        """Start the release beside the live one. Return its address, or None if there is to be no candidate."""

    def end_candidate(self, release: Release) -> None:
        """Free whatever the tested candidate holds that costs money and that promotion does not need."""

    def promote(self, release: Release) -> str | None:
        """Bring the release into service. Return the address to test it at once more, or None if there is no need."""

    def require_answer(self, release: Release) -> None:
        """Raise unless an earlier release answers after `promote` has brought it back."""

    def commit(self, release: Release) -> None:
        """Record a promoted release as live, and retire the one before it."""

    def undo(self, release: Release, cause: BaseException | None = None) -> None:
        """Take back a release that was not committed, and serve the live one again. It is safe to repeat."""

    def recover(self) -> None:
        """Repair what a crash can break outside of any unfinished release."""

    def prune(self) -> None:
        """Remove the releases beyond `serve.keep`."""

    def rollback_targets(self) -> Sequence[Release]:
        """Return the replaced releases that are still kept, the oldest first."""


class HostCommands(Protocol):
    """What `status`, `rollback` and `down` need of a host. None of it takes a pipeline file."""

    def held(self) -> AbstractContextManager[None]:
        """Keep other machines from changing the pipeline's releases, and read the history afresh."""

    def status(self) -> Status:
        """Report what is serving and billing. Nothing is changed."""

    def removal(self) -> Removal | None:
        """Describe what `remove` would do, or return None if nothing is running."""

    def remove(self) -> Iterator[str]:
        """Stop all that serves or bills, and yield a sentence for each thing. Models and records are kept."""


class Host(ReleaseSteps[Release], HostCommands, Protocol[Release]):
    """Where one pipeline's servers run. Its own methods change nothing."""

    traits: HostTraits

    @property
    def engine(self) -> ServingEngine:
        """Return the engine that the pipeline's settings choose for a new release."""

    def check(self) -> None:
        """Raise if it is already known that a release could not start."""

    def check_change(self, live: Release | None, plans: Sequence[ServingPlan]) -> None:
        """Raise if a release with these plans cannot take its place among those that serve."""

    def notes(self, plan: ServingPlan) -> list[str]:
        """Say what the user should know beforehand about how this plan would be released."""

    def endpoint(self, release: Release, example: Body) -> Endpoint:
        """Describe a live release for its users: where it is asked, and a command that sends the example."""

    def answers(self, release: Release) -> bool:
        """Say whether the live address still serves this release and generates text."""

    def other_models(self, release: Release) -> dict[str, str]:
        """Return the addresses of what could answer in an adapter's place: its `base`, and its `predecessor`."""

    def captured(self, system: str | None) -> Iterator[Captured] | None:
        """Yield the live release's traffic, the newest first, as read with `data.system`, if any is kept."""

    def gains_by_adapters(self, plan: ServingPlan) -> bool:
        """Say whether `serve.adapter` would spare requests the wait for a swap of two models with this plan."""

    def serves_unknown_model(self) -> bool:
        """Say whether something is being served that no release accounts for, as after the history was lost."""


def named_target(serve: Serve) -> tuple[str, Hardware]:
    """Return the engine and the hardware that the settings name."""
    return serve.engine, instances()[serve.instances[0]] if serve.instances else Hardware()
