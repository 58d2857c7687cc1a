# The names that users' suites and waivers may rely on. Add to this list at each release, and never remove from it.
data:
  rules: [data.readable, data.has-template, data.role-order, data.special-tokens-once, data.stop-token-learnable,
    data.no-duplicates, data.enough-rows, data.empty-answer, data.answer-fits, data.most-answers-fit, data.fits-context,
    data.stop-token-trained, data.held-out-unseen]
  tables:
    unreadable: [place, cause]
    rows: [place, tokens, tokens_past_context, answer_characters, answer_tokens, cut_answer_tokens, trained_stop_tokens]
    splits: [split, rows, rows_also_in_other_split, repeated_rows, first_repeat]
    forms: [form, rows, rows_without_template]
    disordered: [place, cause]
    doubled_tokens: [place, token]
    frozen_stop_rows: [token, tensor, relative_distance]
  context: [max_length, longest_row_tokens, model_positions]
aws:
  rules: [aws.resources, aws.quota, aws.job-fits, aws.job-tight, aws.cost]
  tables:
    resources: [name, kind, expected, found]
    quotas: [quota, limit, in_use, needed, spare]
    room: [stage, instance, resource, required_gib, available_gib, used_share, parts]
    cost: [setting, most_usd, limit_usd, used_share]
  context: [region]
training:
  rules: [training.finite-loss, training.first-loss, training.weights-changed, training.finite-adapter, training.adapter-saved,
    training.all-ranks, training.sharded, training.holds-a-share]
  tables:
    steps: [step, loss]
    ranks: [rank, world_size, requested_ranks, parameters, unsharded_parameters, held_share]
    adapter: [adapter, saved_tensors, trained_tensors, largest_change, nonfinite_values]
  context: [ranks]
integrity:
  rules: [integrity.readable, integrity.float-weights, integrity.file-size, integrity.missing-tensor, integrity.duplicate-tensor,
    integrity.shape, integrity.dtype, integrity.extra-layer, integrity.unmerged-lora, integrity.refused-tensor, integrity.unexpected-tensor,
    integrity.index, integrity.finite-values, integrity.fits-serving-dtype, integrity.zero-matrix, integrity.tied-head,
    integrity.uncompared-head, integrity.vocabulary, integrity.untrained-token, integrity.declared-storage, integrity.empty-adapter,
    integrity.adapter-tensor, integrity.adapter-update, integrity.adapter-vocabulary]
  tables:
    unreadable: [place, cause]
    model: [model_type, quantization]
    weight_files: [file, size_bytes, required_bytes, missing_bytes]
    expected_tensors: [tensor, copies, files, stored_as, wrapper]
    shapes: [tensor, expected_shape, actual_shape, dtype, expected_dtype, difference, formula]
    extra_tensors: [tensor, file, layers_beyond_config, kind]
    index: [tensor, indexed_file, actual_file]
    values: [tensor, dimensions, nonfinite_values, largest_magnitude, serving_dtype_limit]
    tied_head: [tensor, head_digest, embedding_digest]
    vocabulary: [file, tokenizer_size, used_size, embedding_rows]
    storage: [setting, declared, stored, size_gib]
    token_rows: [token, tensor, relative_distance]
    adapter: [adapter, base, tensors, base_vocabulary, adapter_vocabulary]
    adapter_tensors: [tensor, expected_shape, actual_shape, difference]
    adapter_update: [adapter, largest_update]
  context: [model, serving_dtype, caller, sharded_checkpoint, engine, family, loader]
shards:
  rules: [shards.model-type, shards.shardable, shards.auto-model, shards.language-model, shards.packed-weights, shards.quantize,
    shards.weight-files, shards.task, shards.conversational-task, shards.gpu-count, shards.attention-heads, shards.kv-heads,
    shards.intermediate-size, shards.quantized-layers, shards.padded-vocabulary, shards.last-tokens, shards.rope,
    shards.rope-scaling, shards.partial-rotary, shards.head-dim, shards.config-key, shards.model-option, shards.output-head,
    shards.stored-head, shards.stored-buffer, shards.layers, shards.gpu-capability, shards.newer-gpu, shards.head-size,
    shards.token-limits, shards.context-length, shards.variable, shards.variable-effect, shards.variable-default]
  tables:
    support: [model_type, loader, shards, most_shards]
    splits: [dimension, size, shards, remainder, detail]
    placement: [instance, gpus, shards]
    settings: [setting, kind, intended, engine_reads]
    needs: [need, kind, required, found]
    gpu_features: [feature, kind, gpu, capability, bound, margin]
    head_size: [setting, size, nearest_kernel_size]
    token_limits: [limit, kind, tokens, ceiling, most_tokens]
    variables: [variable, kind, expected, found]
  context: [model_type, working_shards, quantize, own_code, engine, family, loader]
memory:
  rules: [memory.fits, memory.tight]
  tables:
    budget: [device, weights_gib, cache_gib, warm_up_gib, overhead_gib, required_gib, available_gib, used_share, fixed_share,
      cached_tokens, prefill_tokens]
  context: [engine, family, loader]
hygiene:
  rules: [hygiene.address, hygiene.wrapping-folder, hygiene.adapter, hygiene.packaging, hygiene.absent-content, hygiene.absent-spare,
    hygiene.weights, hygiene.config, hygiene.tokenizer, hygiene.tokenizer-file, hygiene.tokenizer-config, hygiene.secret,
    hygiene.secret-variable, hygiene.likely-secret, hygiene.weight-sets, hygiene.stray-code, hygiene.leftover, hygiene.pickled-weights,
    hygiene.tokenizer-settings, hygiene.tokenizer-format, hygiene.remote-code, hygiene.own-code, hygiene.chat-template,
    hygiene.template-feature, hygiene.template-white-space, hygiene.no-chat, hygiene.stop-tokens, hygiene.other-stop-tokens,
    hygiene.root-disk, hygiene.start-up-time]
  tables:
    files: [file, kind, size_bytes, secrets, masked]
    counts: [kind, files, instead, names]
    settings: [setting, kind, intended, engine_reads]
    oddities: [place, kind, detail]
    secret_variables: [variable, evidence, masked]
    download: [model, size_gib]
  context: [model, source, engine, family, loader]
quality:
  rules: [quality.loss-falls, quality.beats-live, quality.pass-rate, quality.case, quality.same-as-trained, quality.probes-tell-apart]
  tables:
    losses: [split, rows, tokens, base_loss, tuned_loss, loss_ratio]
    against_live: [release, rows, live_loss, tuned_loss, loss_ratio]
    cases: [prompt, answer, mismatches, detail]
    pass_rate: [setting, passed, cases, rate, required_rate]
    reproduced: [model, drift, allowance, separation, excess_share, allowance_share]
  context: []
smoke:
  rules: [smoke.responds, smoke.not-empty, smoke.stops, smoke.no-loop, smoke.as-expected, smoke.is-tuned]
  tables:
    responses: [prompt, status, detail]
    generations: [prompt, answer, characters, tokens, finish_reason, looped_share, taught_looped_share]
    comparisons: [prompt, answer, check, mismatches, detail]
    likeness: [model, probes, like_tuned, like_base, answer, tuned_answer]
  context: [max_new_tokens, taught_to_stop]
