"""The commands. Heavy libraries, Prefect among them, are imported only by the commands that need them."""

import os
import signal
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from tunegate.cli.output import byte_progress, command_output, show_report
from tunegate.config.commands import CheckOptions, CompareOptions, ExportOptions, SizeOptions, adapter_engine
from tunegate.config.pipeline import Start
from tunegate.config.pipeline_file import find_pipeline_file
from tunegate.config.problems import validate_options
from tunegate.core.progress import listening
from tunegate.core.shipped import DEMO_PIPELINE
from tunegate.core.system.startup import (
    bypass_proxy_for_loopback,
    collect_garbage_rarely,
    disable_telemetry,
    without_garbage_collection,
)
from tunegate.engines.catalog import DEFAULT_ENGINE, load_engine
from tunegate.engines.pasted import named_engine, parse_env

app = typer.Typer(
    help="Fine-tune a language model and serve it, with a gate at every stage.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Config = Annotated[Path | None, typer.Argument(help="The pipeline file. By default tunegate.yaml in this folder.")]
Name = Annotated[str | None, typer.Argument(help="The pipeline's name. By default that of this folder's pipeline.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change one key of the file. Can be repeated.")
]
Region = Annotated[
    str | None, typer.Option(help="The AWS region to look in. By default the pipeline file's, or where it has run.")
]
StartFrom = Annotated[
    Start,
    typer.Option(case_sensitive=False, help="The first stage to do again. By default, what is unchanged is reused."),
]
Force = Annotated[bool, typer.Option("--force", help="Release even though nothing has changed.")]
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
        from tunegate.cli.init import write_starter

        write_starter(folder, output)


@app.command()
def check(
    model: Annotated[str, typer.Argument(help="A folder, a .tar.gz, an s3:// prefix or archive, or a Hub name.")],
    engine: Annotated[
        str | None,
        typer.Option(
            help=f"tgi, vllm, lmi or hf-toolkit, with :VERSION. By default the image in --env, else {DEFAULT_ENGINE}."
        ),
    ] = None,
    instance: Annotated[str | None, typer.Option(metavar="TYPE", help="A SageMaker type: ml.g5.12xlarge.")] = None,
    gpus: Annotated[str | None, typer.Option(metavar="N", help="How many GPUs, in place of an instance.")] = None,
    gpu_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="The memory of each: 16GiB.")] = None,
    shards: Annotated[str | None, typer.Option(metavar="N", help="By default from --env, else every GPU.")] = None,
    quantize: Annotated[str | None, typer.Option(metavar="Q", help="The engine's own name: bitsandbytes-nf4.")] = None,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Also a notebook's dict, a Compose service or a file. Can be repeated."),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Read headers and small files, not weights.")] = False,
    ask_engine: Annotated[
        bool, typer.Option("--ask-engine", help="Have vLLM itself try to load it. Installs that version on first use.")
    ] = False,
    tools: Annotated[bool, typer.Option("--tools", help="Judge it for tool calling, and choose the parsers.")] = False,
    revision: Annotated[str | None, typer.Option(help="A Hub branch, tag or commit.")] = None,
    base: Annotated[str | None, typer.Option(metavar="MODEL", help="An adapter's base, if it has moved.")] = None,
    adapter: Annotated[
        list[str] | None, typer.Option(metavar="DIR", help="An adapter that vLLM serves unmerged. Can be repeated.")
    ] = None,
    waive: Annotated[
        list[str] | None, typer.Option(metavar="RULE=REASON", help="Make a rule's errors warnings. Can be repeated.")
    ] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the findings as JUnit XML.")] = None,
    as_json: Json = False,
) -> None:
    """Say whether a model will serve, and what will."""
    with command_output("check", as_json=as_json) as output:
        engine = engine or named_engine(env or []) or (adapter_engine() if adapter else None)
        machine = {"instance": instance, "gpus": gpus, "gpu_memory": gpu_memory}
        serving = {"engine": engine, "shards": shards, "quantize": quantize, "tools": tools}
        waivers = [dict(zip(("rule", "reason"), text.split("=", 1), strict=False)) for text in waive or []]
        reading = {"quick": quick, "ask_engine": ask_engine, "revision": revision, "base": base, "waivers": waivers}
        options = validate_options(CheckOptions, "check", machine | serving | reading | {"adapters": adapter})
        options = options.model_copy(update={"env": parse_env(env or [], load_engine(options.engine))})
        with output.console.status("checking"), listening(output.note):
            # A check multiplies no matrices, so starting BLAS's threads would only slow NumPy's import.
            os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
            # A check makes millions of objects for a large model and hardly any garbage, so collecting is wasted time.
            with without_garbage_collection():
                from tunegate.api import checking

                checked = checking.check(model, options)
        if checked.plan:
            output.say(f"Judged for {checked.plan}")
        hardware = {"gpus": gpus, "gpu-memory": gpu_memory}
        show_report(output, checked.report, {name: value for name, value in hardware.items() if value})
        if junit:
            from tunegate.core.records import write_text
            from tunegate.pipeline.report.finding_formats import junit_xml

            write_text(junit, junit_xml(checked.report, model.partition("?")[0]))
        output.finish(checked.report.to_dict(), exit_status=1 if checked.report.errors else 0)


@app.command()
def export(
    model: Annotated[str, typer.Argument(help="An adapter, a model or an FSDP checkpoint, from any source of check.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="A folder, or an s3:// prefix.")],
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="An adapter's base, or the model to take a missing config from.")
    ] = None,
    engine: Annotated[str, typer.Option(help="The version of tgi or vllm to repair for.")] = DEFAULT_ENGINE,
    dtype: Annotated[str | None, typer.Option(metavar="D", help="bfloat16, float16 or float32.")] = None,
    quantize: Annotated[str | None, typer.Option(metavar="Q", help="fp8 halves the linear layers.")] = None,
    merge_onto: Annotated[
        str, typer.Option(metavar="WEIGHTS", help="original, or nf4 for the base as QLoRA saw it.")
    ] = "original",
    revision: Annotated[str | None, typer.Option(help="A Hub branch, tag or commit.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model that is there.")] = False,
    as_json: Json = False,
) -> None:
    """Merge, dequantize, consolidate and repair a model for an engine."""
    with command_output("export", as_json=as_json) as output:
        given = {"base": base, "engine": engine, "dtype": dtype, "merge_onto": merge_onto, "revision": revision}
        options = validate_options(ExportOptions, "export", given | {"overwrite": overwrite, "quantize": quantize})
        from tunegate.api import exporting

        with byte_progress(output) as show_progress:
            exported = exporting.export(model, out, options, show_progress)
        for change in exported.changes:
            output.say(f"- {change}")
        output.say(f"Written to {exported.artifact}. No rule has judged it yet. Next:", style="bold")
        output.say(f"  {exported.check_command}")
        output.finish(exported.to_dict())


@app.command()
def size(
    model: Annotated[str, typer.Argument(help="A model or an adapter, from any source of check.")],
    concurrency: Annotated[str, typer.Option(metavar="N", help="How many requests are under way at once.")],
    input_tokens: Annotated[str, typer.Option(metavar="N", help="The tokens of a typical prompt.")],
    output_tokens: Annotated[str, typer.Option(metavar="N", help="The tokens of a typical answer.")],
    engine: Annotated[str, typer.Option(help="The version of tgi, vllm or lmi.")] = DEFAULT_ENGINE,
    first_token_ms: Annotated[
        str | None, typer.Option(metavar="MS", help="The longest wait for a first token.")
    ] = None,
    tokens_per_second: Annotated[str | None, typer.Option(metavar="N", help="The least for one request.")] = None,
    price: Annotated[
        list[str] | None, typer.Option(metavar="TYPE=USD", help="Your own price for an hour. Can be repeated.")
    ] = None,
    region: Annotated[str | None, typer.Option(help="The AWS region whose prices to ask for.")] = None,
    revision: Annotated[str | None, typer.Option(help="A Hub branch, tag or commit.")] = None,
    base: Annotated[str | None, typer.Option(metavar="MODEL", help="An adapter's base, if it has moved.")] = None,
    as_json: Json = False,
) -> None:
    """Rank the ways to serve a model under a load, the cheapest first."""
    with command_output("size", as_json=as_json) as output:
        load = {"concurrency": concurrency, "input_tokens": input_tokens, "output_tokens": output_tokens}
        limits = {"first_token_ms": first_token_ms, "tokens_per_second": tokens_per_second}
        given = {"engine": engine, "price": _pairs(price), "region": region, "revision": revision, "base": base}
        with output.console.status("sizing"), without_garbage_collection():
            from tunegate.api import sizing
            from tunegate.cli.result_tables import show_sizing

            report, ranked = sizing.size(model, validate_options(SizeOptions, "size", load | limits | given))
        show_sizing(output, ranked, report)
        output.finish(report.to_dict() | ranked.model_dump(mode="json", include={"load", "options", "prices"}))


def _pairs(texts: list[str] | None) -> dict[str, str] | None:
    return {key.strip(): value for key, _, value in (text.partition("=") for text in texts)} if texts else None


@app.command()
def compare(
    models: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help="Folders, adapters, Hub names, http(s) addresses or sagemaker://NAME."),
    ],
    data: Annotated[str, typer.Option(metavar="ROWS", help="Prompts with their right answers, in any data format.")],
    metric: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="By default chosen from what the answers look like. Can be repeated."),
    ] = None,
    column: Annotated[
        list[str] | None, typer.Option(metavar="PART=NAME", help="Which column holds what: prompt=text.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt for the rows that have none.")] = None,
    judge: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="A judge's url, model, key_variable or criteria.")
    ] = None,
    max_rows: Annotated[str | None, typer.Option(metavar="N", help="How many rows to ask. By default 500.")] = None,
    max_new_tokens: Annotated[str | None, typer.Option(metavar="N", help="The token limit of an answer.")] = None,
    as_json: Json = False,
) -> None:
    """Score models by their answers to the same rows, and compare each with the first."""
    with command_output("compare", as_json=as_json) as output:
        from tunegate.api import comparing
        from tunegate.cli.result_tables import show_comparison

        given = {"data": data, "metric": metric and ",".join(metric), "columns": _pairs(column), "system": system}
        limits = {"max_rows": max_rows, "max_new_tokens": max_new_tokens}
        options = validate_options(CompareOptions, "compare", given | limits | {"judge": _pairs(judge)})
        with output.console.status("comparing"), listening(output.note):
            comparison = comparing.compare(models, options)
        show_comparison(output, comparison)
        output.finish(comparison.to_dict())


@app.command()
def plan(config: Config = None, overrides: Overrides = None, as_json: Json = False) -> None:
    """Check all that can be known before training."""
    collect_garbage_rarely()
    with command_output("plan", as_json=as_json) as output:
        path = find_pipeline_file(config)
        with output.console.status("planning"), listening(output.note):
            from tunegate.pipeline.backend_choice import load_pipeline
            from tunegate.pipeline.ownership import require_own_name
            from tunegate.pipeline.plan.planning import make_plan

            pipeline = load_pipeline(path, overrides or [])
            require_own_name(pipeline.name, path)
            planned = make_plan(pipeline, path)
        for line in planned.summary:
            output.say(line)
        show_report(output, planned.report)
        output.finish(planned.to_dict(), exit_status=1 if planned.report.errors else 0)


@app.command()
def run(
    config: Config = None,
    overrides: Overrides = None,
    start_from: StartFrom = "auto",
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Run the train-and-serve flow."""
    collect_garbage_rarely()
    with command_output("run", as_json=as_json) as output:
        from tunegate.cli.run import run_pipeline

        run_pipeline(find_pipeline_file(config), overrides or [], start_from, output, force=force)


@app.command()
def demo(
    overrides: Overrides = None, start_from: StartFrom = "auto", force: Force = False, as_json: Json = False
) -> None:
    """Fine-tune a 135M model on the CPU, and serve it."""
    run(DEMO_PIPELINE, overrides, start_from, force, as_json)


@app.command()
def up(
    config: Config = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port of Prefect's UI and API.")] = 4200,
) -> None:
    """Start a Prefect server and a worker, and register the deployment. Runs until Ctrl-C."""
    collect_garbage_rarely()
    with command_output("up") as output:
        from tunegate.cli.up import serve_deployment
        from tunegate.pipeline.backend_choice import load_pipeline
        from tunegate.pipeline.ownership import require_own_name

        path = find_pipeline_file(config)
        with output.console.status("checking the pipeline file"):
            pipeline = load_pipeline(path)
            require_own_name(pipeline.name, path)
        serve_deployment(path, pipeline.schedule, port, output)


@app.command()
def diagnose(
    log: Annotated[
        Path | None, typer.Argument(metavar="[LOGFILE]", help="A saved log of a job or an endpoint.")
    ] = None,
    endpoint: Annotated[str | None, typer.Option(metavar="NAME", help="Any SageMaker endpoint.")] = None,
    region: Region = None,
    as_json: Json = False,
) -> None:
    """Find the cause of a failure in its log."""
    with command_output("diagnose", as_json=as_json) as output:
        from tunegate.api.diagnosis import diagnose_log

        report = diagnose_log(log, endpoint, region)
        output.findings(report)
        output.finish(report.to_dict(), exit_status=1 if report.errors else 0)


@app.command()
def status(
    name: Annotated[str | None, typer.Argument(help="The pipeline's name. By default this folder's, or all.")] = None,
    region: Region = None,
    as_json: Json = False,
) -> None:
    """Show what is being served, what is billing, and the recent runs."""
    with command_output("status", as_json=as_json) as output:
        from tunegate.cli.endpoints import show_status

        show_status(name, region, output)


@app.command()
def start(
    name: Annotated[str | None, typer.Argument(help="The pipeline's name. By default all.")] = None,
    unit: Annotated[bool, typer.Option("--unit", help="Print a systemd unit that does this at each boot.")] = False,
    as_json: Json = False,
) -> None:
    """Serve this machine's live releases again, as after a reboot. Nothing is trained or released."""
    with command_output("start", as_json=as_json and not unit) as output:
        from tunegate.cli import start as starting

        if unit:
            print(starting.unit(name))
            return
        if not (served := starting.start_releases(name, output)):
            output.say("No release is live on this machine.")
        output.finish({"format": 1, "endpoints": [{"name": each, "url": url} for each, url in served.items()]})


@app.command()
def rollback(name: Name = None, region: Region = None, as_json: Json = False) -> None:
    """Go back one release."""
    with command_output("rollback", as_json=as_json) as output:
        from tunegate.cli import endpoints

        endpoints.roll_back(name, region, output)


@app.command()
def down(
    name: Name = None,
    region: Region = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Stop the endpoint, and whatever else of the pipeline is billing. Its models and records are kept."""
    with command_output("down") as output:
        from tunegate.cli import endpoints

        endpoints.stop(name, region, output, confirmed=yes)


def main() -> None:
    disable_telemetry()
    bypass_proxy_for_loopback()
    # Unwinding as for Ctrl-C is what stops the child processes.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, signal.default_int_handler)
    app()
