"""The demo's training and merge as a plain TRL script: one process, no FSDP, no gates, no evaluation, no server."""

import json
import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from tunegate.config.yaml_file import read_yaml
from tunegate.shipped import DEMO_PIPELINE

demo = read_yaml(DEMO_PIPELINE)
lines = DEMO_PIPELINE.with_name(demo["data"]["train"]).read_text().splitlines()
conversations = [json.loads(line)["messages"] for line in lines[: int(sys.argv[2])]]
options = demo["train"]["sft"]
options["per_device_train_batch_size"] *= demo["train"]["ranks"]
trainer = SFTTrainer(
    AutoModelForCausalLM.from_pretrained(demo["model"], dtype=torch.float32),
    args=SFTConfig(sys.argv[1], **options, use_cpu=True, bf16=False, save_strategy="no"),
    train_dataset=Dataset.from_list([{"prompt": turns[:-1], "completion": turns[-1:]} for turns in conversations]),
    peft_config=LoraConfig(**demo["train"]["lora"], target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.model.merge_and_unload().save_pretrained(sys.argv[1])
