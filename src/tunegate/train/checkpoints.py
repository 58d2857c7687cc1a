"""Saves checkpoints at intervals, and finds the newest complete one to resume from."""

import json
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerCallback

SAVE_SECONDS = 600
FILE_LIST_PREFIX = "tunegate-node-"


def _nodes() -> int:
    return int(os.environ["WORLD_SIZE"]) // int(os.environ["LOCAL_WORLD_SIZE"])


class CheckpointSaver(TrainerCallback):  # type: ignore[misc]
    """A callback that saves a checkpoint every SAVE_SECONDS, and has each node list the files that it wrote.

    The lists show whether a checkpoint is complete: a kill can interrupt a save, and SageMaker copies files to S3 in
    any order.
    """

    def __init__(self) -> None:
        self._saved_at = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_due = torch.tensor(int(time.monotonic() - self._saved_at > SAVE_SECONDS))
        dist.broadcast(is_due, 0)  # All ranks must save together.
        control.should_save = control.should_save or (bool(is_due) and state.global_step < state.max_steps)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        dist.barrier()
        self._saved_at = time.monotonic()
        if state.is_local_process_zero:
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            written = (
                path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(FILE_LIST_PREFIX)
            )
            # SageMaker keeps markers of its own beside the files that it is copying.
            sizes = {str(p.relative_to(folder)): p.stat().st_size for p in written if ".sagemaker-" not in p.name}
            (folder / f"{FILE_LIST_PREFIX}{os.environ['GROUP_RANK']}.json").write_text(
                json.dumps(sizes), encoding="utf-8"
            )
            # The trainer removes old checkpoints only from the first node's disk.
            for old in _saved_checkpoints(folder.parent)[: -(args.save_total_limit or sys.maxsize)]:
                if step_of(old) < state.global_step:
                    shutil.rmtree(old, ignore_errors=True)


def _is_complete(folder: Path) -> bool:
    try:
        lists = [json.loads((folder / f"{FILE_LIST_PREFIX}{node}.json").read_bytes()) for node in range(_nodes())]
        return all((folder / name).stat().st_size == size for sizes in lists for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def step_of(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])


def _saved_checkpoints(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("checkpoint-*") if path.name.rpartition("-")[2].isdigit()), key=step_of)


def newest_complete_checkpoint(folder: Path) -> Path | None:
    return next(filter(_is_complete, reversed(_saved_checkpoints(folder))), None)
