# Teaches an 8B model to call tools. The plan reads from its chat template which parsers vLLM needs.
name: order-desk
model: Qwen/Qwen3-8B
data:
  train: s3://my-bucket/order-chats.jsonl  # each row has messages with tool_calls, and its tools
  system: You look after customers' orders. Use a tool whenever one fits.
train:
  backend: sagemaker
  instance: ml.g6e.2xlarge
  max_hours: 8
  sft: {num_train_epochs: 2, per_device_train_batch_size: 2, max_length: 4096}
export:
  instance: ml.g6e.2xlarge
serve:
  backend: sagemaker
  engine: vllm:0.30.0
  instance: ml.g6e.2xlarge
  tools: true
  env: {SM_VLLM_MAX_MODEL_LEN: 16384}
  smoke:
    cases:
    - prompt: Where is order 8123?
      tools:
      - name: find_order
        description: Look up the state of an order.
        parameters: {type: object, properties: {number: {type: integer}}, required: [number]}
      tool_call: {name: find_order, arguments: {number: 8123}}
