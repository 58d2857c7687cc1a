# Trains an adapter on the attention and the experts of a base that is published in MXFP4. It is served in 16 bits.
name: reasoner
model: openai/gpt-oss-20b
data: {train: s3://my-bucket/worked-problems.jsonl}
train:
  backend: sagemaker
  instance: ml.g6e.12xlarge
  max_hours: 12
  lora:
    target_modules: all-linear
    target_parameters: [experts.gate_up_proj, experts.down_proj]
  sft: {num_train_epochs: 1, per_device_train_batch_size: 2, max_length: 4096}
export:
  instance: ml.g6e.12xlarge
serve:
  backend: sagemaker
  engine: vllm:0.30.0
  instance: ml.g6e.12xlarge
  env: {SM_VLLM_MAX_MODEL_LEN: 16384}
