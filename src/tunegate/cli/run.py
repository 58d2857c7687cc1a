"""The `tunegate run` command, which shows a run's stages, a training bar and a closing summary."""

import shlex
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from tunegate.cli.output import Output, show_report
from tunegate.cli.prefect_server import FlowServer
from tunegate.cli.result_tables import show_tables, show_texts, show_worse_rows
from tunegate.config.pipeline import Pipeline, Start
from tunegate.core import progress
from tunegate.core.errors import ConfigError
from tunegate.pipeline.backend_choice import load_pipeline
from tunegate.pipeline.context import RunEnded, RunFoundDead
from tunegate.pipeline.ownership import require_own_name
from tunegate.pipeline.report.summary import TRIAL_LEGEND, comparison, outcome, score_tables, trial_tables
from tunegate.pipeline.suites import load_gate
from tunegate.store.runs import Run, RunRecord, stored_runs

BAR_LINES = 10
BAR_WIDTH = 20
PLAN_MODULES = ("tunegate.flows.train_and_serve", "torch", "great_expectations", "peft")


def _program() -> str:
    """Return the command that starts tunegate. It is a full path if the environment is not active."""
    beside_python = Path(sys.executable).with_name("tunegate")
    return "tunegate" if shutil.which("tunegate") or not beside_python.exists() else shlex.quote(str(beside_python))


class RunDisplay:
    def __init__(self, output: Output) -> None:
        self.output = output
        self.record: RunRecord | None = None
        self._bars_printed = 0
        times = (TimeElapsedColumn(), TimeRemainingColumn(elapsed_when_finished=True))
        columns = (SpinnerColumn(), TextColumn("{task.description}"), BarColumn(), *times)
        self.live = Progress(
            *columns,
            console=output.console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not output.console.is_terminal,
        )
        self._activity = self.live.add_task("starting Prefect", total=None)

    @property
    def exit_status(self) -> int:
        errors = self.record.report.errors if self.record else []
        return 2 if any(error.rule.startswith("config.") for error in errors) else int(bool(errors))

    def show(self, event: progress.Event) -> None:
        say = self.output.say
        match event:
            case progress.StageStarted(stage):
                say(stage, style="bold cyan")
                self.live.remove_task(self._activity)
                self._activity = self.live.add_task(stage, total=None)
            case progress.Note(text):
                say(f"  {text}")
            case progress.TrainingStep(step, total, loss):
                self._show_step(step, total, f"step {step}/{total}, loss {loss:.3f}")
            case progress.GateJudged(gate, report):
                warnings = sum(finding.severity == "warning" for finding in report.findings)
                counts = f"{report.rules_judged} judged" + (f", warnings: {warnings}" if warnings else "")
                say(f"  {gate} gate: {report.verdict} ({counts})", style="red" if report.errors else "green")
            case progress.StageEnded(_, seconds, passed):
                say(f"  {'done in' if passed else 'stopped after'} {seconds:.0f} s", style="dim")
            case RunFoundDead(record):
                say(f"  run {record.run_id} was killed: clearing up after it")
            case RunEnded(record):
                self.record = record

    def _show_step(self, step: int, total: int, label: str) -> None:
        if self.output.console.is_terminal:
            self.live.update(self._activity, description=label, completed=step, total=total)
        elif step * BAR_LINES // total not in (0, self._bars_printed):
            # A log cannot be redrawn, so it gets a bar for every tenth of the way.
            self._bars_printed = step * BAR_LINES // total
            self.output.say(f"  [{'#' * (step * BAR_WIDTH // total):-<{BAR_WIDTH}}] {label}")

    def show_summary(self, record: RunRecord) -> None:
        output = self.output
        output.say()
        show_tables(output, trial_tables(record), TRIAL_LEGEND)
        if sentence := comparison(record):
            output.say(sentence, style="bold")
        show_tables(output, score_tables(card := record.scorecard))
        if card and card.worse:
            show_worse_rows(output, card.worse, card.worse_rows)
        elif record.answers:
            pairs = [(pair.prompt, pair.base, pair.tuned) for pair in record.answers]
            show_texts(output, ("Prompt", "Base model", "Tuned model"), pairs)
        if record.metrics:
            output.say(f"Held-out loss: {record.metrics.losses}")
        output.say(f"Report: {Run(record).report}")
        if record.state == "passed":
            output.say(f"Model: {record.artifact}")
        for address in record.published.values():
            output.say(f"Published: {address}")
        if record.up_to_date_with and record.state == "passed":
            output.say("Up to date. Pass --force to release it again.", style="bold green")
        else:
            show_report(output, record.report)
        if record.state != "passed":
            output.say(outcome(record) if record.stage == "publish" else "Nothing was deployed.")
        if record.endpoint:
            output.say(f"\nServing at {record.endpoint.place}. Try it:", style="bold")
            output.say(f"  {record.endpoint.example_request}")
            output.say("Stop it with:", style="bold")
            output.say(f"  {_program()} down {record.name}")


def _repeats_last_run(pipeline: Pipeline) -> bool:
    """Say whether the last run served a model with these settings. If so, this one will probably need no plan."""
    last = next(stored_runs(pipeline.name), None)
    return bool(last and last.record.endpoint and last.record.pipeline == pipeline.model_dump(mode="json"))


def run_pipeline(path: Path, overrides: list[str], start_from: Start, output: Output, *, force: bool) -> None:
    with ExitStack() as stack:
        with output.console.status("starting"):
            try:
                load_pipeline(path, overrides, checks_options=False)
            except ConfigError:
                load_pipeline(path, overrides)  # This lists the mistakes in the training options too.
                raise
            # The server starts in its own process while the slow checks run in this one.
            server = stack.enter_context(FlowServer())
            # The flow checks these again. Here a mistake, or a secret, is stopped before it is a Prefect parameter.
            pipeline = load_pipeline(path, overrides)
            load_gate(pipeline.gate, path)
            require_own_name(pipeline.name, path)
            if force or start_from != "auto" or not _repeats_last_run(pipeline):
                server.import_while_starting(PLAN_MODULES)
        output.say(f"{pipeline.name} ({path})", style="bold")
        display = RunDisplay(output)
        with display.live, progress.listening(display.show):
            try:
                server.run_flow(path, overrides, start_from, force=force)
            except BaseException:
                # Once there is a record, it holds the failure.
                if display.record is None or display.record.state == "passed":
                    raise
    assert display.record is not None
    display.show_summary(display.record)
    output.finish(display.record.to_dict(), exit_status=display.exit_status)
