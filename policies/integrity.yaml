# Checkpoints that were saved wrong. No rule here needs a forward pass or an earlier checkpoint.

extends: []

params:
  # Text-only Gemma 3 ships one unused image token past its last row.
  spare_tokens: 1
  # Healthy heads have a zero row for padding at most; a lost shard or slice zeroes far more.
  max_zero_share: 0.05
  # Public heads keep 0.7 or more, and tiny healthy runs fell no lower than 0.08.
  min_residual_share: 0.01
  # The lowest among public heads is pythia-70m's 0.08.
  min_distinct_share: 0.005
  # Of going on past the marker that ends a turn: outright, and over the chance of stopping.
  min_overrun_probability: 0.001
  overrun_ratio: 0.25

meanings:
  spare_tokens: How many tokens may lack a row in the embeddings.
  max_zero_share: The largest share of the embeddings' or the head's rows that may be zero.
  min_residual_share: The head has collapsed if `output_residual_share` is under this.
  min_distinct_share: The head has collapsed if `output_distinct_share` is under this.
  min_overrun_probability: The chance of writing on past the end of a turn that is too small to matter.
  overrun_ratio: How large the chance of writing on past a turn may be, as a share of the chance of stopping.

ladders:
  loading: [[undeclared_quantization, ungathered, config_mismatch, wrapper_prefix, head_missing], unloadable]
  idle_tokens: [idle_chat_template, untrained_tokens]
  wrapper: [wrapper_prefix, wrapped_names]
  blank_rows: [head_zeroed, [input_zeroed, head_collapsed]]
  stop_token: [stop_token_stale, end_token_ignored]
  adapter_alone: [adapter_without_base, no_head]

rules:
  - name: truncated
    severity: critical
    role: cause
    when: now.truncated_files > 0
    message: "Weights are cut short: {evidence.truncated_files}."
    causes: The disk filled up, the job was killed while saving, or a copy was interrupted.
    advice: Copy the file again, or resume from the last good checkpoint.

  - name: missing_files
    severity: critical
    role: cause
    when: now.missing_files > 0
    message: "The index lists what is not there: {evidence.missing_files}."
    causes: A shard was not saved or uploaded, or the index is left from an earlier save.
    advice: Restore the shard, or save again into an empty folder.

  - name: shadowed_weights
    severity: warning
    when: now.shadowed_weight_sets > 0
    message: >-
      The folder holds more than one set of weights. A loader reads the set that was screened,
      and ignores {evidence.shadowed_weight_sets}.
    causes: A model was saved into a folder that already held one.
    advice: Delete the stale set.

  - name: ungathered
    severity: critical
    role: cause
    when: now.ungathered_tensors > 0
    message: "Weights were not gathered before saving: {evidence.ungathered_tensors}."
    causes: Under ZeRO-3 or FSDP, one rank saved its own placeholders or slices.
    advice: >-
      Set stage3_gather_16bit_weights_on_model_save, or save a full state dict. DeepSpeed's
      zero_to_fp32.py can recover the weights if the rank files were kept.

  - name: config_mismatch
    severity: critical
    role: cause
    when: now.mismatched_tensors > 0
    message: "Tensors do not fit the model: {evidence.mismatched_tensors}."
    causes: >-
      The config, or an adapter's base, is another model's or predates a resize, or only part of
      the model was saved.
    advice: Save the model and its config together with save_pretrained.

  - name: wrapper_prefix
    severity: critical
    role: cause
    when: now.unloadable_tensors > 0
    message: >-
      Weights will not load: the names of {now.unloadable_tensors:.0f} tensors hold
      {evidence.unloadable_tensors}
    causes: The model was saved from inside torch.compile, DDP, FSDP or PEFT.
    advice: Strip the prefix from the names, and unwrap the model before saving.

  - name: wrapped_names
    severity: notice
    when: now.wrapped_tensors > 0
    message: "Tensor names hold {evidence.wrapped_tensors} from a training wrapper."
    causes: The state dict was taken from a compiled or distributed model, and not from the one inside.
    advice: Strip the prefix before loading into a bare model.

  - name: nonfinite_weights
    severity: critical
    role: cause
    when: now.nonfinite_values > 0
    message: "Weights hold NaN or infinite values: {evidence.nonfinite_values}."
    causes: Training diverged, or values above 65,504 were cast to float16.
    advice: Resume from the last good checkpoint, or save in bfloat16 if the cast was the cause.

  - name: adapter_inert
    severity: critical
    role: cause
    when: now.adapter_inert > 0
    message: "The adapter does not change its base: {evidence.adapter_inert}."
    causes: No gradient reached it, or its state dict was filtered twice or never gathered.
    advice: Check that the adapter's parameters train, and save it with save_pretrained.

  - name: adapter_without_base
    severity: warning
    when: now.adapter_base_missing > 0
    message: "Only the adapter's own file was checked: {evidence.adapter_base_missing}."
    causes: Its config names a path on another machine, or a repo that is private or gone.
    advice: Give the base with --base, or with the watch entry's base.

  # Only a notice, because torchtune saves every epoch this way.
  - name: adapter_beside_weights
    severity: notice
    role: trade_off
    when: now.adapter_beside_weights > 0
    message: >-
      The full weights were screened without the adapter beside them, which transformers applies
      on top if peft is installed.
    causes: An adapter was merged into its own folder, or a trainer saved both.
    advice: Move the adapter away if it is already merged. To screen it, name its file.

  - name: head_missing
    severity: critical
    role: cause
    when: now.head_missing > 0
    message: >-
      The output head is missing: none is stored or tied, so transformers will load a random
      head. If the model was trained tied, set tie_word_embeddings to true.
    causes: The tie flag changed after training, or only the model's body was saved.
    advice: Correct the flag in config.json, or save again with the head.

  - name: no_head
    severity: notice
    role: symptom
    when: now.head_unmeasured > 0
    message: "No output head was measured: {evidence.head_unmeasured}."
    causes: It is an encoder or a classifier, or its head is quantized or has an unusual name.
    advice: If it is a language model, screen an unquantized copy or name the head.

  - name: head_reinitialised
    severity: critical
    role: cause
    when: now.head_random > 0
    message: "The output head looks freshly initialised: {evidence.head_random}."
    causes: The model was loaded without its head, under a wrong tie flag or name, and saved again.
    advice: Restore the head from the checkpoint that this one was made from.

  - name: head_zeroed
    severity: critical
    role: cause
    # Some recipes start the head at zero.
    when: now.output_zero_share > params.max_zero_share AND now.step IS DISTINCT FROM 0
    message: "The output head is blank: the rows of {now.output_zero_share:.0%} of the tokens are zero."
    causes: The head was saved from uninitialised or offloaded memory, or a shard was left blank.
    advice: Resume from the last good checkpoint.

  - name: input_zeroed
    severity: critical
    role: cause
    when: now.input_zero_share > params.max_zero_share
    message: "The input embeddings are blank: the rows of {now.input_zero_share:.0%} of the tokens are zero."
    causes: The matrix was saved from uninitialised or offloaded memory, or a shard was left blank.
    advice: Resume from the last good checkpoint.

  - name: head_collapsed
    severity: critical
    role: cause
    when: >-
      now.output_residual_share < params.min_residual_share
      OR now.output_distinct_share < params.min_distinct_share
    message: >-
      The output head has collapsed: {now.output_distinct_share:.2%} of it lies outside its mean
      row, and {now.output_residual_share:.2%} of that outside its few strongest directions.
    causes: Training diverged, or a low-rank factor or a broadcast row was saved in the head's place.
    advice: Resume from the last good checkpoint.

  - name: tie_contradicted
    severity: warning
    when: now.tie_contradicted > 0
    message: >-
      Loaders will disagree on the output head: the config ties it to the input matrix, but
      {evidence.tie_contradicted}. The stored head was screened.
    causes: The two were untied in training, as by FSDP, a resize or a merged adapter.
    advice: Set tie_word_embeddings to false in config.json.

  - name: tokenizer_outgrew_matrix
    severity: critical
    role: cause
    when: now.used_tokens_without_rows > 0 OR now.tokens_without_rows > params.spare_tokens
    message: "The tokenizer has tokens with no embedding row: {evidence.tokens_without_rows}."
    causes: Tokens were added without a resize, or the tokenizer is another model's.
    advice: Call resize_token_embeddings(len(tokenizer)) and train the new rows.

  - name: tokenizer_damaged
    severity: critical
    role: cause
    when: now.tokenizer_damaged > 0
    message: "The tokenizer or its settings cannot be loaded: {evidence.tokenizer_damaged}"
    causes: A copy was cut short, the repo was cloned without git-lfs, or an editor added a byte-order mark.
    advice: Copy the tokenizer's files again, from this run's base if need be.

  - name: undeclared_quantization
    severity: critical
    role: cause
    when: now.undeclared_quantization > 0
    message: >-
      The config has no quantization_config, so a loader will ignore the scales of
      {evidence.undeclared_quantization}.
    causes: A quantized model's weights were saved beside the float model's config.
    advice: Restore the quantization_config, or expand the weights.

  - name: unloadable
    severity: critical
    when: now.unloadable > 0
    message: "The model does not load: {evidence.unloadable}"
    causes: The config or the tokenizer was edited, gained a byte-order mark, or does not belong to these weights.
    advice: Correct or restore what the message names.

  - name: stop_token_stale
    severity: warning
    when: now.stale_stop_tokens > 0
    message: "Generation will stop in the wrong place, or never: {evidence.stale_stop_tokens}."
    causes: The config kept its class's default id, or the id that another tokenizer had.
    advice: Set eos_token_id to the tokenizer's, in config.json and generation_config.json.

  - name: end_token_ignored
    severity: warning
    # The probe may clear it: Gemma 2 follows its marker with a stop token, and a model that was
    # never taught to chat does not write the marker at all.
    when: >-
      now.end_token_ignored > 0
      AND coalesce(now.overrun_probability > greatest(params.min_overrun_probability,
        params.overrun_ratio * now.end_of_turn_probability), true)
    message: "Generation will not stop at the end of a turn: {evidence.end_token_ignored}."
    causes: The generation config is the base model's, from before the chat template was set.
    advice: Add that id to eos_token_id in generation_config.json.

  # Only a notice, because transformers sets truncation anew at each call. Other engines do not.
  - name: truncation_left_on
    severity: notice
    when: now.tokenizer_truncation > 0
    message: tokenizer.json has truncation switched on, and cuts every text at {now.tokenizer_truncation} tokens.
    causes: The tokenizer was saved after a call with truncation=True.
    advice: Set truncation to null in tokenizer.json.

  - name: untrained_tokens
    severity: warning
    when: now.untrained_used_tokens > 0
    message: "Tokens in use were never trained: {evidence.untrained_used_tokens}."
    causes: The embeddings were frozen, as under plain LoRA, or the data never held these tokens.
    advice: Train the embeddings and the head, or use a template made of trained tokens.

  # Published base models often ship a chat template that they were never trained under.
  - name: idle_chat_template
    severity: notice
    role: trade_off
    when: now.idle_chat_template > 0 AND coalesce(now.step, 0) = 0 AND base.checkpoint IS NULL
    message: >-
      This base model ships a chat template whose tokens it never trained:
      {evidence.untrained_used_tokens}.
    advice: A tune that uses the template must train the embeddings and the head.

  - name: untrained
    severity: notice
    role: trade_off
    when: now.untrained > 0
    message: The embeddings cannot be told from a random initialisation.
    causes: This is the start of pretraining, or the trained weights were never loaded.
    advice: If it should be trained, check the loading log for weights that were newly initialised.
