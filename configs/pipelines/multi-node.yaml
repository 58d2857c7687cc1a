# Trains an adapter on a gated 70B model on two machines, and updates an autoscaled endpoint with canary traffic.
name: analyst
model: meta-llama/Llama-3.1-70B
data: {train: s3://my-bucket/reports.jsonl}
train:
  backend: sagemaker
  instance: ml.p4de.24xlarge
  nodes: 2
  max_hours: 12
  sft: {num_train_epochs: 1, per_device_train_batch_size: 2, max_length: 4096}
serve:
  backend: sagemaker
  instance: ml.p4d.24xlarge
  env: {MAX_INPUT_TOKENS: 4096, MAX_TOTAL_TOKENS: 6144}
  count: 2
  canary_percent: 50
  alarms: [analyst-5xx]
  autoscaling: {max_count: 4, requests_per_minute: 120}
aws:
  hub_token_secret: huggingface-token
  tags: {team: research}
