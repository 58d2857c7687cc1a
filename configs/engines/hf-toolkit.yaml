# This file describes SageMaker's general Hugging Face inference container. Its versions are those of the transformers
# inside it. tgi.yaml explains the format.
# Sources are in github.com/aws/sagemaker-huggingface-inference-toolkit, under src/sagemaker_huggingface_inference_toolkit/.
# The 4.26 and 4.28 images were later rebuilt with a newer toolkit. These facts are those of their first builds.
format: 1
default: 4.51.3
versions: [4.17.0, 4.26.0, 4.28.1, 4.37.0, 4.48.0, 4.49.0, 4.51.3, 5.5.3]
older_choices: [4.37.0]
facts:
  auto_model_for:
    source: transformers_utils.py, get_pipeline
    4.17.0: [causal types, own code]

  # The container loads these forms of weights from a folder or an archive.
  loaded_weights:
    source: transformers 4.18 reads shards; the images have the safetensors package once transformers requires it
    4.17.0: [pytorch_model.bin]
    4.26.0: {add: [sharded .bin files]}
    4.37.0: {add: [safetensors]}

  # The container downloads these forms of weights when it is given a Hub name.
  fetched_weights:
    source: transformers_utils.py, _load_model_from_hub
    4.17.0: [pytorch_model.bin]
    4.37.0: {add: [safetensors, sharded .bin files]}

  fixed_dtype:
    source: transformers_utils.py, get_pipeline, which names no dtype
    4.17.0: float32
    5.5.3: null

  variables:
    source: handler_service.py, transformers_utils.py
    4.17.0:
      HF_MODEL_ID: {setting: model, kind: text}
      HF_MODEL_REVISION: {kind: text}
      HF_TASK: {setting: task, kind: text}
    4.37.0: {add: {HF_TRUST_REMOTE_CODE: {setting: trust_remote_code, kind: switch}}}
