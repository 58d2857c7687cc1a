# Trains every weight of a 7B model with FSDP over eight A100s, and serves it on four A10Gs.
name: support-bot
model: Qwen/Qwen2.5-7B-Instruct
data: {train: s3://my-bucket/tickets.jsonl}
train:
  backend: sagemaker
  instance: ml.p4d.24xlarge
  method: full
  max_hours: 6
  sft: {learning_rate: 1e-5, num_train_epochs: 2, per_device_train_batch_size: 4, max_length: 2048}
export:
  instance: ml.g5.2xlarge  # large enough to evaluate a 7B model
serve:
  backend: sagemaker
  instance: ml.g5.12xlarge
  shards: auto
