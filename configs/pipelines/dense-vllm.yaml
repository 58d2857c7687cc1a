# Trains an adapter on a 27B model that also sees, with text alone. The export keeps its vision tower.
name: writer
model: Qwen/Qwen3.5-27B
data:
  train: s3://my-bucket/drafts.jsonl
  system: You write product descriptions in our house style.
train:
  backend: sagemaker
  instance: ml.g6e.12xlarge
  max_hours: 12
  sft: {num_train_epochs: 2, per_device_train_batch_size: 2, max_length: 4096}
export:
  instance: ml.g6e.12xlarge  # large enough to evaluate a 27B model
serve:
  backend: sagemaker
  engine: vllm:0.30.0
  instance: ml.g6e.12xlarge
  env: {SM_VLLM_MAX_MODEL_LEN: 32768}
