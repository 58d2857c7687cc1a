"""Runs training on this machine, under torchrun."""

import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from tunegate import processes, progress, workers
from tunegate.config.pipeline import Train
from tunegate.errors import ConfigError
from tunegate.train.job import LORA_DEFAULTS, PROGRESS_FILE, SFT_DEFAULTS, LoggedLoss, TrainJob, TrainResult

MOST_CPU_RANKS = 64
WORKER_MODULE = "tunegate.train.worker"


@dataclass(frozen=True)
class Hardware:
    device: Literal["cpu", "cuda"]
    ranks: int

    def __str__(self) -> str:
        unit = "GPU" if self.device == "cuda" else "CPU rank"
        return f"FSDP2 over {self.ranks} {unit}s" if self.ranks > 1 else f"one {unit}"


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def choose_hardware(train: Train, gpus: int) -> Hardware:
    on_cpu = train.device == "cpu" or (train.device == "auto" and not gpus)
    if not on_cpu and not gpus:
        raise ConfigError.of("config.invalid", "train.device", "This machine has 0 GPUs.", "Use auto or cpu.")
    ranks = train.ranks if isinstance(train.ranks, int) else 1 if on_cpu else gpus
    if ranks > (MOST_CPU_RANKS if on_cpu else gpus):
        limit = f"the CPU takes at most {MOST_CPU_RANKS}" if on_cpu else f"this machine has {gpus} GPUs"
        remedy = "Lower train.ranks or leave it out. To train without a GPU, set train.device: cpu."
        raise ConfigError.of("config.invalid", "train.ranks", f"Training needs {ranks} ranks, and {limit}.", remedy)
    return Hardware("cpu" if on_cpu else "cuda", ranks)


def train_locally(
    train: Train, hardware: Hardware, model: Path, train_examples: Path, held_out_examples: Path, folder: Path
) -> TrainResult:
    job = TrainJob(
        model=model,
        train_examples=train_examples,
        held_out_examples=held_out_examples,
        device=hardware.device,
        sft=SFT_DEFAULTS | train.sft,
        lora=LORA_DEFAULTS | train.lora,
        rendezvous_file=folder / "ranks.rendezvous",
    )
    # torchrun's usual store listens on every interface. Ranks on one machine can meet through a file instead.
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={hardware.ranks}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=torchrun.rendezvous", "--rdzv-conf=store_type=file"),
        *(f"--local-addr={processes.LOOPBACK}", "--module", WORKER_MODULE),
    ]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    cores = len(psutil.Process().cpu_affinity() or [1]) if sys.platform == "linux" else psutil.cpu_count() or 1
    env = {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": str(max(1, cores // hardware.ranks)),
    }
    if hardware.device == "cpu":
        env["CUDA_VISIBLE_DEVICES"] = ""

    folder.mkdir(parents=True)
    (folder / PROGRESS_FILE).touch()
    with (folder / PROGRESS_FILE).open(encoding="utf-8") as log:

        def forward_progress() -> None:
            for line in log.readlines():
                logged = LoggedLoss.model_validate_json(line)
                progress.emit(progress.TrainingStep(logged.step, logged.total_steps, logged.loss))

        remedy = "Check train.sft and train.lora. If memory ran out, lower per_device_train_batch_size or max_length."
        return workers.run_job("train", command, job, folder, TrainResult, remedy, env, forward_progress)
