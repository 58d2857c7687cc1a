# This file says what each version of Text Generation Inference needs in order to start and to answer correctly.
#
# A fact holds from its version until the next one listed. `add` and `remove` change the previous value.
#
# A quirk is a config setting that the engine reads differently from transformers, from the version `since` up to but
# not including `until`. Its formulas `when`, `intended` and `reads` can use these names:
#   c            the config                    named_class  the first entry of its `architectures`
#   g            the model's sizes             q            its quantization
#   s            its RoPE scaling              rope         the type of that scaling
#   tied         whether its head is tied      layout       its layout
#   stored       the names of its tensors      studied      whether it has a layout, and one of the `studied_types`
#
# Sources are in github.com/huggingface/text-generation-inference, compared at every tag. Python paths are under
# server/text_generation_server/, cm/ is models/custom_modeling/, and the launcher is launcher/src/main.rs.
format: 1
default: 3.3.6
versions: [1.1.0, 1.1.1, 1.2.0, 1.3.0, 1.3.1, 1.3.2, 1.3.3, 1.3.4, 1.4.0, 1.4.1, 1.4.2, 1.4.3, 1.4.4, 1.4.5, 2.0.0,
           2.0.1, 2.0.2, 2.0.3, 2.0.4, 2.1.0, 2.1.1, 2.2.0, 2.3.0, 2.3.1, 2.4.0, 2.4.1, 3.0.0, 3.0.1, 3.0.2, 3.1.0,
           3.1.1, 3.2.0, 3.2.1, 3.2.2, 3.2.3, 3.3.0, 3.3.1, 3.3.2, 3.3.3, 3.3.4, 3.3.5, 3.3.6, 3.3.7]
# These versions are offered when the default does not pass. SageMaker has images of both.
older_choices: [3.0.1, 2.0.2]
facts:
  transformers:
    source: server/requirements*.txt, and from 3.1.1 server/uv.lock
    1.1.0: 4.33.2
    1.3.4: 4.36.1
    1.4.0: 4.37.1
    1.4.4: 4.39.0
    2.0.1: 4.40.0
    2.0.3: 4.41.0  # The image has a commit from shortly before this release.
    2.2.0: 4.43.1
    2.3.1: 4.45.0
    2.4.1: 4.46.0
    3.0.2: 4.48.0  # The image does not pin this version.
    3.1.1: 4.48.3
    3.2.0: 4.49.0
    3.2.3: 4.51.0

  native_types:
    source: models/__init__.py, get_model
    1.1.0: [RefinedWeb, RefinedWebModel, baichuan, bloom, falcon, gpt_bigcode, gpt_neox, idefics, llama, mistral, mpt,
      opt, t5]
    1.3.0: {add: [mixtral]}
    1.4.0: {add: [phi]}
    1.4.2: {add: [gemma]}
    1.4.3: {add: [qwen2, starcoder2]}
    1.4.4: {add: [cohere]}
    1.4.5: {add: [dbrx]}
    2.0.0: {add: [llava_next]}
    2.0.2: {add: [idefics2, phi3]}
    2.0.3: {add: [gpt2, paligemma]}
    2.1.0: {add: [gemma2]}
    2.2.0: {add: [deepseek_v2]}
    2.3.0: {add: [gptj]}
    2.3.1: {add: [mllama, phimoe]}
    2.4.0: {add: [granite]}
    2.4.1: {add: [mamba, qwen2_vl]}
    3.0.2: {add: [idefics3]}
    3.1.0: {add: [deepseek_v3]}
    3.1.1: {add: [qwen2_5_vl]}
    3.2.0: {add: [gemma3, gemma3_text]}
    3.2.3: {add: [llama4]}  # 3.2.2 already names it, but its transformers lacks it.

  # With these loaders the engine's own code, and not that of transformers, reads the config and quantized weights.
  own_code_loaders:
    source: models/__init__.py, get_model
    1.1.0: [native]

  # These types are served through transformers' own code, and can still be split over shards.
  backend_types:
    source: models/__init__.py, _supports_flex_attn and later is_backend_compatible() of the image's transformers
    3.0.2: [aria_text, cohere2, diffllama, emu3, glm, olmo, olmo2, olmoe]
    3.1.1: []
    3.2.0: [cohere2, glm, helium, olmo, olmo2]
    3.2.3: {add: [llama4_text, phi4_multimodal, qwen3]}

  # These types are handed to transformers' own code too, and fail at warm-up.
  failing_types:
    source: transformers 4.51.0, Qwen3MoeDecoderLayer, which does not pass TGI's cache on to the attention
    3.2.3: [qwen3_moe]

  # AutoModel also loads these: the other causal types that transformers has, and models with their own code.
  auto_model_for:
    source: models/__init__.py; 3.1.1 calls is_backend_compatible, which its transformers lacks
    1.1.0: [causal types, own code]
    3.0.2: [own code]
    3.1.1: []
    3.2.0: [causal types, own code]

  # If this config key is set, the type is loaded by AutoModel and not by TGI's own code.
  auto_model_when_set:
    source: models/__init__.py, the falcon branch
    1.1.0: {falcon: alibi, RefinedWeb: alibi, RefinedWebModel: alibi}

  # This loader takes over for these native types when their tensor names start with `transformer.`.
  loader_of_prefixed:
    source: models/__init__.py, the gpt2 branch
    2.0.3: {gpt2: none}
    2.0.4: {gpt2: auto-model}

  # These types are native, but the image's transformers needs the model's own code to read their config.
  remote_config_types:
    source: models/flash_llama.py, AutoConfig.from_pretrained
    2.0.2: [baichuan, phi3]
    2.0.3: [baichuan]

  # These types are native, but have no fused attention and no paged cache.
  plain_attention_types:
    source: models/__init__.py, the types built on CausalLM and Seq2SeqLM
    1.1.0: [bloom, idefics, mamba, mpt, opt, t5]

  # On GPUs below this compute capability, the other native types are loaded by AutoModel.
  auto_model_below_capability:
    source: utils/flash_attn.py
    1.1.0: 7.5
    2.2.0: 0

  # If these types use a sliding window, AutoModel loads them on GPUs older than Ampere.
  window_needs_ampere_types:
    source: models/__init__.py, HAS_FLASH_ATTN_V2_CUDA
    1.3.4: [mistral, mixtral, qwen2, starcoder2]
    2.1.0: []

  # Each feature needs a GPU of at least this compute capability.
  capabilities:
    source: layers/attention/cuda.py; 2.2.0 takes FlashAttention 2 on any GPU
    1.1.0: {attention kernels: 7.5, bfloat16: 8.0, a sliding window: 8.0}
    2.2.0: {add: {attention kernels: 8.0, logit soft-capping: 8.0}}
    2.3.0: {add: {attention kernels: 7.5}}

  # Before version 2.7, PyTorch has no code for GPUs newer than this.
  newest_capability:
    source: Dockerfile, PYTORCH_VERSION
    1.1.0: 9.0
    3.3.1: null

  newest_built_capability:
    source: Dockerfile, TORCH_CUDA_ARCH_LIST
    3.3.1: 9.0

  head_sizes:
    source: the paged attention and flashinfer kernels that server/Makefile-* pin
    1.1.0: [64, 80, 96, 112, 128, 256]
    2.3.0: {add: [32, 120, 192]}

  unshardable_types:
    source: models/mamba.py
    1.1.0: [mamba]

  # For these types, every shard gets a copy of the key/value heads. Other types have theirs split.
  copied_kv_head_types:
    source: cm/flash_santacoder_modeling.py
    1.1.0: [gpt_bigcode]

  # An embedding that does not divide over the shards loses its last rows.
  drops_last_tokens:
    source: utils/layers.py, TensorParallelEmbedding
    1.1.0: true
    1.4.0: false

  # For these types, every shard holds all the attention heads.
  replicated_attention_types:
    source: models/transformers_flash_causal_lm.py, REPLICATED_ATTENTION_MODELS
    3.1.1: [olmo2]

  # For these native types, tensor names may lack the prefix `transformer.` or `model.`.
  bare_name_types:
    source: cm/flash_gpt2_modeling.py, models/bloom.py, cm/opt_modeling.py
    1.1.0: [bloom, gpt2]
    3.0.2: {add: [opt]}

  # For these native types, tensor names must lack that prefix.
  bare_only_types:
    source: models/bloom.py, which gave Weights a prefix; cm/opt_modeling.py
    1.1.0: [bloom]
    1.1.1: []
    2.2.0: [bloom]
    2.3.0: {add: [opt]}
    3.0.2: {remove: [opt]}

  # For these types, a tied embedding and head may be stored under the head's name alone.
  head_as_embedding_types:
    source: models/__init__.py, aliases
    1.1.0: [falcon, gpt_bigcode]

  # These types read the output head's tensor even if the config ties it to the embedding.
  explicit_head_types:
    source: cm/flash_{llama,mistral,mixtral,neox,gptj,phi,qwen2}_modeling.py
    1.1.0: [gpt_neox, gptj, llama, mistral, mixtral, phi, phi3, qwen2]
    2.0.3: {remove: [llama, phi3]}
    2.3.0: {remove: [qwen2]}

  # TGI reads these buffers from the weights, but transformers no longer saves them.
  stored_buffers:
    source: cm/flash_neox_modeling.py, PositionRotaryEmbedding.load
    1.1.0: {gpt_neox: gpt_neox.layers.0.attention.rotary_emb.inv_freq}
    1.4.1: {}

  # Only these types obey partial_rotary_factor. The others rotate the whole head.
  partial_rotary_types:
    source: cm/flash_{phi,neox}_modeling.py
    1.1.0: [gpt_neox, phi]

  # These types need this many layers, because TGI builds the first and the last layer separately.
  least_layers:
    source: cm/flash_llama_modeling.py
    2.2.0: {baichuan: 2, granite: 2, llama: 2, phi3: 2, phimoe: 2}

  # TGI's own config class has these defaults, which differ from those of transformers.
  config_defaults:
    source: cm/flash_mixtral_modeling.py
    1.3.0: {mixtral: {rope_theta: 10000.0}}
    2.2.0: {}

  # TGI applies these types of RoPE scaling, and each needs the keys listed.
  rope_scaling_keys:
    source: utils/layers.py, later layers/rotary.py. Yarn is miscomputed before 2.2.0, and linear is dropped from 2.0.3.
    1.1.0: {linear: [factor], dynamic: [factor]}
    2.0.3: {add: {su: [short_factor, long_factor]}, remove: [linear]}
    2.2.0:
      add:
        yarn: [factor, original_max_position_embeddings]
        llama3: [factor, low_freq_factor, high_freq_factor, original_max_position_embeddings]
        longrope: [short_factor, long_factor]
    2.4.1: {add: {default: []}}
    3.1.1: {add: {mrope: [mrope_section]}}

  # This says how rope_scaling must name its type. "*" stands for all other model types.
  rope_type_keys:
    source: layers/rotary.py, and the config classes of the image's transformers
    1.1.0: {"*": type, phi3: only type}
    2.0.2: {add: {llama: only type}}
    2.2.0: {phi3: only type, llama: not both}
    2.3.1: {phi3: only type}

  # A weight file is not read if its name contains one of these.
  skipped_name_parts:
    source: utils/hub.py, _weight_files_from_dir
    1.3.4: [adapter, args, arguments, training]
    2.3.1: {remove: [adapter]}

  # These types are served in bfloat16. All others are served in float16, whatever the checkpoint says.
  bfloat16_types:
    source: models/__init__.py, default_dtype
    1.4.2: [dbrx, deepseek_v2, deepseek_v3, gemma, gemma2, gemma3, gemma3_text, idefics3, llama4, mllama, paligemma,
      qwen2_5_vl, qwen2_vl]

  # `takes` lists the stored formats that each accepts. `bits` is the size that it shrinks float weights to.
  quantizations:
    source: the launcher's Quantization; utils/quantization.py; the Dockerfile for capabilities
    1.1.0:
      bitsandbytes: {takes: [float], bits: 8, with_dtype: false}
      bitsandbytes-nf4: {takes: [float], bits: 4.2, with_dtype: false}
      bitsandbytes-fp4: {takes: [float], bits: 4.2, with_dtype: false}
      eetq: {takes: [float], bits: 8, capability: 8.0, with_dtype: false}
      gptq: {takes: [gptq], with_dtype: false}
      awq: {takes: [awq], capability: 8.0, with_dtype: false}
    1.2.0:
      add:
        bitsandbytes: {takes: [float], bits: 8}
        bitsandbytes-nf4: {takes: [float], bits: 4.2}
        bitsandbytes-fp4: {takes: [float], bits: 4.2}
    1.4.1: {add: {gptq: {takes: [gptq, awq], with_dtype: false}}}
    2.0.0: {add: {fp8: {takes: [float], bits: 8, capability: 8.9, with_dtype: false}}}
    2.1.0:
      add:
        exl2: {takes: [exl2], capability: 8.0, with_dtype: false, most_shards: 1}
        marlin: {takes: [marlin], capability: 8.0, with_dtype: false}
    2.2.0: {add: {fp8: {takes: [float, fp8], bits: 8, capability: 8.0, with_dtype: false}}}
    2.3.1: {add: {fp8: {takes: [float, fp8, compressed-tensors], bits: 8, capability: 8.0, with_dtype: false}}}
    2.4.1:
      add:
        fp8: {takes: [float, fp8], bits: 8, capability: 8.0, with_dtype: false}
        compressed-tensors: {takes: [compressed-tensors], capability: 8.0, with_dtype: false}

  # The weights may be stored in these formats when transformers loads the model for the engine.
  transformers_formats:
    source: models/causal_lm.py, which calls from_pretrained
    1.1.0: [float, bitsandbytes-4bit, bitsandbytes-8bit]

  # Each quant_method in config.json switches on this quantization.
  detected_quantizations:
    source: models/__init__.py, get_model; from 2.3.0 also the launcher
    2.0.0: {awq: awq, gptq: gptq}
    2.1.0: {add: {exl2: exl2}}
    2.2.0: {add: {fbgemm_fp8: fp8}}
    2.3.0: {add: {bitsandbytes: bitsandbytes, eetq: eetq, fp8: fp8, marlin: marlin}}
    2.3.1: {add: {compressed-tensors: fp8}}
    2.4.1: {add: {compressed-tensors: compressed-tensors}}

  # If the launcher detects a quantization, that one conflicts with DTYPE just as a named one does.
  launcher_detects_quantization:
    source: the launcher, Config.quantize
    2.3.0: true

  # These formats use the Marlin kernel from compute capability 8.0, if their bits and group size allow it.
  marlin_formats:
    source: layers/marlin/gptq.py, can_use_gptq_marlin
    2.1.1: [gptq]
    2.3.0: [awq, gptq]

  # Versions that do not read desc_act try the exllama kernel for every 4-bit GPTQ layer.
  reads_desc_act:
    source: utils/weights.py, _get_gptq_params
    1.3.4: true

  # The default token limits are fixed numbers, or follow from the model, or follow from the free memory.
  token_defaults:
    source: the launcher, main
    1.1.0: fixed
    2.0.0: model
    2.4.1: memory

  # The default prefill shrinks to what fits on the GPU.
  prefill_fits_memory:
    source: the launcher, vram_maximum
    3.0.0: true

  # This says whether long inputs are prefilled in pieces by default. Earlier versions cannot do so at all.
  chunks_prefill:
    source: models/globals.py, PREFILL_CHUNKING
    2.4.0: false
    3.0.0: true

  # Without MAX_TOTAL_TOKENS, a model that is prefilled in pieces is limited to the tokenizer's model_max_length.
  obeys_model_max_length:
    source: models/flash_causal_lm.py, warmup
    2.4.1: true

  # The router renders chat templates with minijinja, which supports these features.
  template_features:
    source: router/src/infer.rs, later router/src/infer/chat_template.rs
    1.1.0: []
    1.4.0: [templates]
    2.0.0: {add: [a list of templates, strip()]}
    2.1.0: {add: [Python string methods]}
    3.1.1: {add: [strftime_now, break and continue]}
    3.3.0: {add: [generation tags]}

  # The router makes these replacements in a template before it parses it.
  template_replacements:
    source: router/src/infer/chat_template.rs
    3.2.0: {"messages[0]['content'][0]['text']": "messages[0]['content']"}
    3.3.0: {add: {"[::-1]": "|reverse"}}

  # The tokenizer adds its special tokens to a rendered chat too, although the template has written them.
  adds_bos_to_chats:
    source: router/src/validation.rs, add_special_tokens
    1.4.0: true
    2.3.0: false

  # Chat templates are read from these files, or else from tokenizer_config.json, never from chat_template.jinja.
  template_files:
    source: router/src/server.rs
    3.2.0: [chat_template.json]

  # The stop tokens in generation_config.json count only for these native types, and only if they are a list.
  stop_list_types:
    source: models/flash_llama.py, later models/flash_causal_lm.py
    2.0.2: [llama, phi3]
    2.2.0: ["*"]

  # If these files are present, tokenizer.json is not needed.
  slow_tokenizer_files:
    source: models/flash_llama.py, models/flash_qwen2.py
    1.1.0: {llama: [tokenizer.model]}
    1.4.3: {add: {qwen2: [vocab.json, merges.txt]}}
    2.0.2: {remove: [qwen2]}
    2.0.4: {}

  # These types need those files, because they cannot use tokenizer.json.
  slow_tokenizer_types:
    source: models/flash_qwen2.py, Qwen2Tokenizer
    1.4.3: [qwen2]
    2.0.2: []

  default_shards:
    source: the launcher, find_num_shards
    1.1.0: every GPU

  # This says whether SageMaker's /invocations route takes messages. The switch is MESSAGES_API_ENABLED.
  invocations_chat:
    source: router/src/server.rs, later router/src/sagemaker.rs
    1.1.0: never
    1.4.0: by switch
    2.4.0: always
  # The chat route always samples, so it refuses a temperature of 0.
  chat_always_samples:
    source: router/src/server.rs chat_completions
    1.4.0: true
    2.0.2: false
  # If two variables control one setting, the one listed later wins.
  variables:
    source: the launcher's Args, and sagemaker-entrypoint.sh
    1.1.0:
      MODEL_ID: {setting: model, kind: text}
      HF_MODEL_ID: {setting: model, kind: text}
      NUM_SHARD: {setting: shards, kind: count}
      SM_NUM_GPUS: {setting: shards, kind: count, may_be_blank: true}
      SHARDED: {setting: sharded, kind: flag}
      CUDA_VISIBLE_DEVICES: {setting: visible_gpus, kind: text}
      QUANTIZE: {setting: quantize, kind: text}
      HF_MODEL_QUANTIZE: {setting: quantize, kind: text, may_be_blank: true}
      DTYPE: {setting: dtype, kind: [float16, bfloat16]}
      TRUST_REMOTE_CODE: {setting: trust_remote_code, kind: flag}
      HF_MODEL_TRUST_REMOTE_CODE: {setting: trust_remote_code, kind: flag, may_be_blank: true}
      MAX_INPUT_LENGTH: {setting: max_input_tokens, kind: count}
      MAX_TOTAL_TOKENS: {setting: max_total_tokens, kind: count}
      MAX_BATCH_PREFILL_TOKENS: {setting: max_prefill_tokens, kind: count}
      MAX_BATCH_TOTAL_TOKENS: {setting: max_batch_tokens, kind: count}
      ROPE_SCALING: {setting: rope_scaling, kind: [linear, dynamic]}
      CUDA_MEMORY_FRACTION: {kind: fraction}
      MAX_CONCURRENT_REQUESTS: {kind: count}
      MAX_WAITING_TOKENS: {kind: whole}
      MAX_BEST_OF: {kind: whole}
      MAX_STOP_SEQUENCES: {kind: whole}
      VALIDATION_WORKERS: {kind: count}
      DISABLE_CUSTOM_KERNELS: {kind: flag}
      JSON_OUTPUT: {kind: flag}
      HF_MODEL_REVISION: {kind: text, may_be_blank: true}
    1.3.0: {add: {SPECULATE: {setting: speculate, kind: whole}}}
    1.4.0: {add: {MESSAGES_API_ENABLED: {kind: flag}}}
    1.4.1: {add: {MAX_BATCH_SIZE: {setting: max_batch_size, kind: count}}}
    2.0.0:
      add:
        MAX_INPUT_TOKENS: {setting: max_input_tokens, kind: count, excludes: MAX_INPUT_LENGTH}
        CUDA_GRAPHS: {kind: text}
    2.0.1: {add: {MAX_CLIENT_BATCH_SIZE: {kind: whole}}}
    2.3.0: {add: {ATTENTION: {setting: attention, kind: [paged, flashdecoding, flashinfer]}}}
    2.4.0:
      add:
        KV_CACHE_DTYPE: {setting: cache_dtype, kind: [fp8_e4m3fn, fp8_e5m2]}
        PREFILL_CHUNKING: {setting: chunking, kind: switch}
        MESSAGES_API_ENABLED: {kind: text}  # It is accepted, but no longer needed.

quirks:
- {setting: head_dim, kind: head_dim, types: [cohere, granite, llama, mixtral, phi3, qwen2, starcoder2],
   intended: g.head_dim, reads: g.hidden // g.heads, source: "cm/flash_{llama,qwen2,mixtral,starcoder2,cohere}_modeling.py"}
- {setting: head_dim, kind: head_dim, types: [mistral], until: 2.2.0,
   intended: g.head_dim, reads: g.hidden // g.heads, source: cm/flash_mistral_modeling.py}

- {setting: num_kv_heads, kind: config, types: [falcon], intended: g.kv_heads,
   reads: "c.num_kv_heads or c.n_head_kv or (1 if c.multi_query else g.heads)", source: cm/flash_rw_modeling.py RWConfig}
- {setting: parallel_attn, kind: config, types: [falcon], intended: "c.get('parallel_attn', true)",
   reads: "c.get('parallel_attn', false)", source: cm/flash_rw_modeling.py RWConfig}
- {setting: num_ln_in_parallel_attn, kind: config, types: [falcon], since: 2.0.3,
   when: c.new_decoder_architecture and g.layers != 80, intended: c.num_ln_in_parallel_attn or 2,
   reads: c.num_ln_in_parallel_attn, source: cm/flash_rw_modeling.py FlashRWLayerNorm}
- {setting: mlp_type, kind: config, types: [starcoder2], since: 2.2.0, intended: c.mlp_type or 'default',
   reads: c.mlp_type, source: cm/flash_starcoder2_modeling.py}
- {setting: norm_type, kind: config, types: [starcoder2], since: 2.2.0, intended: c.norm_type or 'layer_norm',
   reads: c.norm_type, source: cm/flash_starcoder2_modeling.py}
- {setting: hidden_act, kind: config, types: [gemma2], since: 2.2.0, until: 2.3.0,
   intended: c.hidden_act or c.hidden_activation or 'gelu_pytorch_tanh', reads: c.hidden_act,
   source: cm/flash_gemma2_modeling.py}
- {setting: sliding_window_pattern, kind: config, types: [gemma3_text], when: c._sliding_window_pattern,
   intended: c._sliding_window_pattern, reads: c.sliding_window_pattern or 6, source: cm/gemma3/configuration_gemma3.py}
- {setting: head_dim, kind: config, types: [llama], since: 2.2.0, until: 2.3.1, when: c.head_dim is none,
   intended: g.head_dim, reads: none, source: "models/flash_causal_lm.py, where the config class keeps a null"}
- {setting: head_dim, kind: config, types: [mixtral], since: 2.2.0, until: 3.0.2, when: c.head_dim is none,
   intended: g.head_dim, reads: none, source: models/flash_causal_lm.py}
- {setting: head_dim, kind: config, types: [granite, phi, phi3, qwen2, starcoder2], since: 2.2.0, until: 3.3.0,
   when: c.head_dim is none, intended: g.head_dim, reads: none, source: models/flash_causal_lm.py}
- {setting: original_max_position_embeddings, kind: config, when: "rope in ('longrope', 'su')",
   intended: "c.original_max_position_embeddings or s.original_max_position_embeddings
     or (4096 if c.model_type == 'phi3' else g.positions)",
   reads: "c.original_max_position_embeddings or (4096 if c.model_type == 'phi3' else none)", source: layers/rotary.py}
- {setting: architectures, kind: config, types: [gpt_bigcode], when: not named_class,
   intended: "['GPTBigCodeForCausalLM']", reads: none, source: cm/flash_santacoder_modeling.py}

- {setting: sliding_window, kind: window, types: [qwen2], until: 2.2.0,
   when: "not c.use_sliding_window and 0 < (c.get('sliding_window', 4096) or 0) < g.positions", intended: none,
   reads: "c.get('sliding_window', 4096)", source: "cm/flash_qwen2_modeling.py; Qwen2Config drops it only in 4.43 to 4.48"}
- {setting: sliding_window, kind: window, types: [qwen2], since: 3.2.0,
   when: "not c.use_sliding_window and 0 < (c.get('sliding_window', 4096) or 0) < g.positions", intended: none,
   reads: "c.get('sliding_window', 4096)", source: "cm/flash_qwen2_modeling.py; Qwen2Config drops it only in 4.43 to 4.48"}

- {setting: tie_word_embeddings, kind: head, types: [gemma], since: 2.0.3, intended: tied, reads: "true",
   source: cm/flash_gemma_modeling.py}
- {setting: tie_word_embeddings, kind: head, types: [bloom, gemma2, gemma3_text, gpt2, gpt_bigcode, opt], intended: tied,
   reads: "true", source: "cm/flash_{gemma2,gemma3,gpt2,santacoder}_modeling.py, cm/{bloom,opt}_modeling.py"}
- {setting: lm_head.bias, kind: head, types: [gptj, phi], when: "'lm_head.bias' in stored", intended: "'added'",
   reads: "'left out'", source: layers/tensor_parallel.py TensorParallelHead.load}

- {setting: attention_bias, kind: option, types: [llama], until: 2.4.0, when: c.attention_bias, intended: "true",
   reads: "false", source: cm/flash_llama_modeling.py}
- {setting: mlp_bias, kind: option, types: [llama], until: 2.0.3, when: c.mlp_bias, intended: "true", reads: "false",
   source: cm/flash_llama_modeling.py}
- {setting: attention_bias, kind: option, types: [gemma, gemma2, gemma3_text], when: c.attention_bias, intended: "true",
   reads: "false", source: "cm/flash_{gemma,gemma2,gemma3}_modeling.py"}
- {setting: qk_layernorm, kind: option, types: [phi], when: c.qk_layernorm, intended: "true", reads: "false",
   source: cm/flash_phi_modeling.py}
- {setting: multi_query, kind: option, types: [gpt_bigcode], intended: g.kv_heads == 1, reads: "true",
   source: cm/flash_santacoder_modeling.py}
- {setting: multi_query, kind: option, types: [falcon], when: not c.new_decoder_architecture, intended: g.kv_heads == 1,
   reads: "true", source: cm/flash_rw_modeling.py FlashRWAttention}
- {setting: parallel_attn, kind: option, types: [falcon], when: c.new_decoder_architecture,
   intended: "c.get('parallel_attn', true)", reads: "true", source: cm/flash_rw_modeling.py FlashRWLargeLayer}
- {setting: num_ln_in_parallel_attn, kind: option, types: [falcon], until: 2.0.3, when: c.new_decoder_architecture,
   intended: c.num_ln_in_parallel_attn or 2, reads: "2", source: cm/flash_rw_modeling.py FlashRWLargeLayer}
- {setting: rope_theta, kind: option, types: [falcon], until: 2.0.3, intended: c.rope_theta or 10000, reads: "10000",
   source: cm/flash_rw_modeling.py}
- {setting: weight_block_size, kind: option, until: 3.1.0, when: q.block, intended: q.block, reads: none,
   source: layers/fp8.py}
- {setting: attention_bias, kind: option, types: [gpt_neox], intended: "c.get('attention_bias', true)", reads: "true",
   source: cm/flash_neox_modeling.py}
- {setting: sliding_window, kind: option, types: [mistral], until: 1.3.2, when: c.sliding_window is none, intended: none,
   reads: "'a number'", source: models/flash_mistral.py}
- {setting: final_logit_softcapping, kind: option, types: [gemma2], since: 2.2.0, when: c.final_logit_softcapping is none,
   intended: none, reads: "'a number'", source: cm/flash_gemma2_modeling.py}
- {setting: attn_logit_softcapping, kind: option, types: [gemma3_text], intended: c.attn_logit_softcapping, reads: none,
   source: cm/flash_gemma3_modeling.py}
- {setting: rope_scaling, kind: option, types: [llama], since: 2.2.0, until: 2.3.1, when: rope == 'yarn', intended: rope,
   reads: "'an error'", source: "transformers 4.43 refuses the original_max_position_embeddings that TGI needs"}
- {setting: rope_scaling, kind: option, types: [phi3], when: "s and 'short_factor' not in s", intended: rope,
   reads: "'longrope'", source: Phi3Config of the image's transformers}
- {setting: "beta_fast, beta_slow and attention_factor", kind: option, when: "rope == 'yarn' and studied",
   intended: "[s.beta_fast or 32, s.beta_slow or 1, s.attention_factor or none]",
   reads: "[32, 1, none]", source: layers/rotary.py}
- {setting: quant_method, kind: option, types: [gpt_bigcode], when: q.stored == 'awq', intended: "'awq'", reads: "'gptq'",
   source: cm/flash_santacoder_modeling.py}
- {setting: checkpoint_format, kind: option, when: "q.stored == 'gptq' and c.quantization_config is mapping",
   intended: "c.quantization_config.checkpoint_format == 'gptq_v2' and 'gptq_v2' or 'gptq'", reads: "'gptq'",
   source: layers/gptq/__init__.py}
- {setting: quantization_config, kind: option, since: 2.3.1, until: 2.4.1, when: q.stored == 'compressed-tensors',
   intended: "'fp8' if q.has_fp8 else 'integers'", reads: "'fp8'", source: models/__init__.py get_model}
- {setting: quantization_config, kind: option, since: 2.3.1, until: 2.4.0,
   when: q.stored == 'compressed-tensors' and not c.compression_config, intended: "'this key'",
   reads: "'compression_config'", source: models/__init__.py get_model}
