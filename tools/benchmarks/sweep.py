"""Sets a sweep beside the training of every combination, on a tenth of BANKING77.

`python sweep.py FOLDER`, where the folder holds that dataset's train.csv.
"""

import csv
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from tunegate.config.sweep import combinations
from tunegate.core.shipped import DEMO_PIPELINE
from tunegate.core.system.startup import disable_telemetry
from tunegate.core.yaml_file import read_yaml

ROWS = 1000
GRID = {"learning_rate": [3e-4, 1.5e-3, 6e-3], "lora.r": [4, 32]}
OPTIONS = {"num_train_epochs": 1, "per_device_train_batch_size": 16, "warmup_steps": 3, "load_best_model_at_end": True}


def trained(path: Path, home: Path, *overrides: str):
    from tunegate.pipeline.backend_choice import load_pipeline
    from tunegate.pipeline.context import RunContext, RunOptions
    from tunegate.pipeline.steps.plan import plan
    from tunegate.pipeline.steps.train import train

    os.environ["TUNEGATE_HOME"] = str(home)
    run = RunContext.new(load_pipeline(path, overrides), path, RunOptions())
    planned = plan(run)
    started = time.monotonic()
    return run.record, train(run, planned).result, time.monotonic() - started


def main() -> None:
    disable_telemetry()
    with Path(sys.argv[1], "train.csv").open(encoding="utf-8", newline="") as file:
        rows = random.Random(0).sample(list(csv.DictReader(file)), ROWS)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        data = {
            "train": "rows.jsonl",
            "columns": {"prompt": "text", "completion": "category"},
            "system": "Name the intent.",
        }
        settings = {"name": "banking", "model": read_yaml(DEMO_PIPELINE)["model"], "data": data}
        path = folder / "tunegate.yaml"
        path.write_text(json.dumps(settings | {"train": {"device": "cpu", "sft": OPTIONS}, "serve": None}))

        record, _, seconds = trained(path, folder / "sweep", f"train.sweep={json.dumps(GRID)}")
        print(f"sweep: {sum(trial.steps for trial in record.trials)} steps in {seconds:.0f} s")
        for trial in record.trials:
            print(f"  {trial.label}: {trial.failure or f'{trial.score:.4f}'} after {trial.steps} steps", flush=True)
        for chosen in combinations(GRID):
            own = [f"train.{key if '.' in key else f'sft.{key}'}={value}" for key, value in chosen.items()]
            _, result, seconds = trained(path, folder / "grid", *own)
            print(f"{chosen}: {result.score:.4f} after {result.losses[-1].step} steps in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
