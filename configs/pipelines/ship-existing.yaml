# Trains nothing. Exports, judges and releases an existing model or adapter.
name: coder
model: Qwen/Qwen2.5-Coder-32B  # or a folder, or s3://my-bucket/job/output/model.tar.gz
serve:
  backend: sagemaker
  instance: ml.g6e.12xlarge
  candidate: false  # the smoke test then runs only on the live endpoint
  smoke:
    max_new_tokens: 64
    cases: [{prompt: Write a Python function that adds two numbers., contains: def}]
