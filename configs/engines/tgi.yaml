# What Text Generation Inference needs in order to start and to answer correctly.
# An entry holds from its `since` version until a later entry for the same fact.
# Sources are in github.com/huggingface/text-generation-inference, at the tag of that version;
# Python paths are under server/text_generation_server/.
format: 1
versions: [3.3.4, 3.3.5, 3.3.6, 3.3.7]
facts:
- fact: native_types
  since: 3.3.4
  source: models/__init__.py, ModelType and get_model
  value: [baichuan, bloom, cohere, dbrx, deepseek_v2, deepseek_v3, falcon, gemma, gemma2, gemma3, gemma3_text, gpt2,
          gpt_bigcode, gpt_neox, gptj, granite, idefics, idefics2, idefics3, llama, llama4, llava_next, mamba, mistral,
          mixtral, mllama, mpt, opt, paligemma, phi, phi3, phimoe, qwen2, qwen2_5_vl, qwen2_vl, starcoder2, t5]

- fact: transformers_backend_types
  since: 3.3.4
  source: models/__init__.py, is_backend_compatible() of the image's transformers 4.51
  value: [cohere2, glm, glm4, helium, llama4_text, olmo, olmo2, phi4_multimodal, qwen3, qwen3_moe]

- fact: auto_model_types
  since: 3.3.4
  source: models/__init__.py, the other causal language models of the image's transformers 4.51
  value: [aria_text, bamba, bart, bert, bert-generation, big_bird, bigbird_pegasus, biogpt, blenderbot,
          blenderbot-small, camembert, codegen, cpmant, ctrl, data2vec-text, diffllama, electra, emu3, ernie,
          falcon_mamba, fuyu, git, got_ocr2, gpt_neo, gpt_neox_japanese, granitemoe, granitemoeshared, jamba, jetmoe,
          mamba2, marian, mbart, megatron-bert, moshi, mvp, nemotron, olmoe, openai-gpt, pegasus, persimmon, plbart,
          prophetnet, qwen2_moe, recurrent_gemma, reformer, rembert, roberta, roberta-prelayernorm, roc_bert, roformer,
          rwkv, stablelm, xglm, xlm, xlm-roberta, xlm-roberta-xl, xlnet, xmod, zamba, zamba2]

- fact: auto_model_when_set  # a config key that sends a native type to AutoModel
  since: 3.3.4
  source: models/__init__.py, the falcon branch
  value: {falcon: alibi}

- fact: unshardable_types
  since: 3.3.4
  source: models/mamba.py
  value: [mamba]

- fact: copied_kv_head_types  # elsewhere key/value heads are split, never copied
  since: 3.3.4
  source: models/custom_modeling/flash_santacoder_modeling.py
  value: [gpt_bigcode]

- fact: bare_name_types  # native types whose tensor names may lack `transformer.` or `model.`
  since: 3.3.4
  source: models/custom_modeling/flash_gpt2_modeling.py, models/bloom.py, models/custom_modeling/opt_modeling.py
  value: [bloom, gpt2, opt]

- fact: explicit_head_types  # these read the output head's tensor even where the config ties it
  since: 3.3.4
  source: models/custom_modeling/flash_{mistral,mixtral,neox,gptj,phi}_modeling.py
  value: [gpt_neox, gptj, mistral, mixtral, phi]

- fact: tied_head_types  # these look for an untied head under a name that no checkpoint has
  since: 3.3.4
  source: models/custom_modeling/flash_{gemma,gemma2,gemma3}_modeling.py
  value: [gemma, gemma2, gemma3_text]

- fact: dropped_head_bias_types
  since: 3.3.4
  source: layers/tensor_parallel.py, TensorParallelHead.load
  value: [gptj, phi]

- fact: derived_head_dim_types  # these take hidden_size / heads, whatever head_dim says
  since: 3.3.4
  source: models/custom_modeling/flash_{llama,qwen2,mixtral,starcoder2,cohere}_modeling.py
  value: [cohere, granite, llama, mixtral, phi3, qwen2, starcoder2]

- fact: partial_rotary_types  # the others rotate the whole head, whatever partial_rotary_factor says
  since: 3.3.4
  source: models/custom_modeling/flash_{phi,neox}_modeling.py
  value: [gpt_neox, phi]

- fact: least_layers  # the first and the last layer are built apart
  since: 3.3.4
  source: models/custom_modeling/flash_llama_modeling.py
  value: {granite: 2, llama: 2, phi3: 2}

- fact: required_config_keys  # with the value that transformers' own model implies
  since: 3.3.4
  source: models/custom_modeling/flash_starcoder2_modeling.py
  value: {starcoder2: {mlp_type: default, norm_type: layer_norm}}

- fact: config_defaults
  since: 3.3.4
  source: models/custom_modeling/, and the configs of transformers 4.51
  value: {rope_theta: 10000.0, rotary_emb_base: 10000.0, rope_local_base_freq: 10000.0}

- fact: rope_scaling_keys  # the types that are applied, with the keys that each needs; linear is read but dropped
  since: 3.3.4
  source: layers/rotary.py, PositionRotaryEmbedding.static
  value:
    default: []
    dynamic: [factor]
    llama3: [factor, low_freq_factor, high_freq_factor, original_max_position_embeddings]
    longrope: [short_factor, long_factor]
    mrope: [mrope_section]
    su: [short_factor, long_factor]
    yarn: [factor, original_max_position_embeddings]

- fact: tokenizer_class_names  # what transformers 5 writes, and the name that the image knows
  since: 3.3.4
  source: server/uv.lock pins transformers 4.51
  value: {TokenizersBackend: PreTrainedTokenizerFast}

- fact: skipped_name_parts  # a weight file is not read if its name holds one of these
  since: 3.3.4
  source: utils/hub.py, _weight_files_from_dir
  value: [args, arguments, training]

- fact: bfloat16_types  # all others are served in float16, whatever the checkpoint says
  since: 3.3.4
  source: models/__init__.py, default_dtype
  value: [dbrx, deepseek_v2, deepseek_v3, gemma, gemma2, gemma3, gemma3_text, llama4, mllama, paligemma]
