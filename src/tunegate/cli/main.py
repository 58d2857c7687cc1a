"""The commands. Heavy libraries, Prefect among them, are imported only by the commands that need them."""

import signal
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from tunegate import progress
from tunegate.cli import endpoints, prefect_host, starter
from tunegate.cli.output import command_output
from tunegate.cli.terminal import RunDisplay, show_report
from tunegate.config.loading import find_pipeline_file, load_pipeline, read_pipeline_name
from tunegate.switches import disable_telemetry

app = typer.Typer(
    help="Fine-tune a language model and serve it, with a gate at every stage.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Config = Annotated[
    Path | None, typer.Argument(help="The pipeline file. By default tunegate.yaml in this folder, or else the demo.")
]
Name = Annotated[str | None, typer.Argument(help="The pipeline's name. By default that of this folder's pipeline.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change one key of the file. Can be repeated.")
]
Json = Annotated[bool, typer.Option("--json", help="Write one JSON object, and nothing else, to standard output.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tunegate {version('tunegate')}")
        raise typer.Exit


@app.callback()
def options(
    _version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path()) -> None:
    """Write the demo's pipeline file and data, to start from."""
    with command_output("init") as output:
        starter.write_starter(folder, output)


@app.command()
def plan(config: Config = None, overrides: Overrides = None, as_json: Json = False) -> None:
    """Check all that can be known before training."""
    with command_output("plan", as_json=as_json) as output:
        path = find_pipeline_file(config)
        with output.console.status("planning"):
            pipeline = load_pipeline(path, overrides or [])
            from tunegate.planning import make_plan

            planned = make_plan(pipeline, path)
        for line in planned.summary:
            output.say(line)
        show_report(output, planned.report)
        output.finish(planned.to_dict(), exit_status=1 if planned.report.errors else 0)


@app.command()
def run(config: Config = None, overrides: Overrides = None, as_json: Json = False) -> None:
    """Run the train-and-serve flow."""
    with command_output("run", as_json=as_json) as output:
        path = find_pipeline_file(config)
        with output.console.status("starting"):
            # Here too, so that a mistake is shown before a server starts and reaches no Prefect parameter.
            pipeline = load_pipeline(path, overrides or [])
            from tunegate.gate.loading import load_gate

            load_gate(pipeline.gate, path)
        output.say(f"{pipeline.name} ({path})", style="bold")
        with RunDisplay(output) as display, progress.listening(display.show):
            try:
                prefect_host.run_flow(path, overrides or [])
            except BaseException:
                # Once there is a record, it holds the failure.
                if display.record is None or display.record.state == "passed":
                    raise
        assert display.record is not None
        display.show_summary(display.record)
        output.finish(display.record.to_dict(), exit_status=display.exit_status)


@app.command()
def up(
    config: Config = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port of Prefect's UI and API.")] = 4200,
) -> None:
    """Start a Prefect server and a worker, and register the deployment. Runs until Ctrl-C."""
    with command_output("up") as output:
        path = find_pipeline_file(config)
        with output.console.status("checking the pipeline file"):
            load_pipeline(path)
        prefect_host.serve_deployment(path, port, output)


@app.command()
def status(
    name: Annotated[str | None, typer.Argument(help="The pipeline's name. By default this folder's, or all.")] = None,
    as_json: Json = False,
) -> None:
    """Show what is being served."""
    with command_output("status", as_json=as_json) as output:
        endpoints.show_status(name, output)


@app.command()
def down(name: Name = None, yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False) -> None:
    """Stop the endpoint. Its model and records are kept."""
    with command_output("down") as output:
        endpoints.stop(name or read_pipeline_name(find_pipeline_file(None)), output, named=bool(name), confirmed=yes)


def main() -> None:
    disable_telemetry()
    # Unwinding as for Ctrl-C is what stops the child processes.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, signal.default_int_handler)
    app()
