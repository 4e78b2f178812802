# Models that load, and are wrong all the same. docs/validation.md has the record of these rules.

extends: [alone]

params:
  # Public models have under 1% of negative norm weights.
  max_negative_norm_share: 0.1
  max_faint_share: 0.01
  # Healthy models stay under 0.1, and shared seeds left 0.9.
  max_slice_correlation: 0.3
  # A loss this far above its best is put down to a drastic change, where one is found.
  blame_ratio: 1.10
  # Any other change takes the blame only from here, where `degraded` would fire anyway.
  ruin_ratio: 1.25
  # Another device or precision may move a loss by this share.
  rounding: 0.002
  # A tensor drawn afresh lies 1 or more from where it was, and a tuned one under 0.1.
  drastic_change: 0.6
  # A run that goes on never comes this much nearer to its base.
  restart_ratio: 0.75
  # Of an ability's best score, beyond its noise. docs/exam.md has what sound tunes lost.
  max_ability_fall: 0.3

meanings:
  max_negative_norm_share: The largest share of the norms' weights that may be negative.
  max_faint_share: The largest share of input rows that may be faint, beyond the base's share.
  max_slice_correlation: How alike a matrix's slices may be, beyond what they are in the base.
  blame_ratio: The multiple of its best loss from which a drastic change is blamed for it.
  ruin_ratio: The multiple of its best loss from which any change of settings is blamed for it.
  rounding: The share by which a loss may move and still count as unchanged.
  drastic_change: The relative change from which a tensor counts as replaced rather than tuned.
  restart_ratio: A run has restarted if its distance from its base falls to this share of what it was.
  max_ability_fall: The share of its best score that an ability may lose. Four abilities scale this bar, as `ability_fall` says.

define:
  prose_hurt: worse(best.bits_per_byte_prose, params.blame_ratio)
  prose_ruined: worse(best.bits_per_byte_prose, params.ruin_ratio)
  prose_improved: within(best.bits_per_byte_prose, 1 - params.rounding)
  prose_unchanged: within(best.bits_per_byte_prose, 1 + params.rounding) AND NOT prose_improved
  some_domain_improved: >-
    within(base.domain_loss, 1 - params.rounding) OR within(base.bits_per_byte_math, 1 - params.rounding)
    OR within(base.bits_per_byte_code, 1 - params.rounding)
  an_ability_fell: now.ability_fall > params.max_ability_fall
  behaves_as_base: (now.loss_change_from_base < params.rounding AND now.ability_change_from_base < 0.01) IS TRUE
  newly_quantized: now.quantized > 0 AND base.quantized = 0 AND now.layout <> 'peft'
  # A conversion has its source's step, or none.
  was_trained: >-
    coalesce(now.step > 1, now.trainer_gain IS NOT NULL) AND base.step IS DISTINCT FROM coalesce(now.step, -1)
  # A merged tune has no step either, so something else must show that this is none.
  only_converted: >-
    NOT was_trained AND now.layout <> 'peft'
    AND (newly_quantized OR now.step = base.step OR now.changed_tensor_share < 0.15) IS TRUE
  fairly_quantized: >-
    only_converted AND newly_quantized AND NOT prose_ruined
    AND (an_ability_fell OR worse(best.domain_loss, params.ruin_ratio)) IS NOT TRUE
  # The default pack sets these, since it has the rules that then report the trouble.
  training_blew_up: 'false'
  collapsed_in_training: 'false'
  # A few tensors have moved, but only as far as a merged adapter moves them.
  adapter_merged: now.outlying_change > 0 AND now.outlying_change <= params.drastic_change
  # A new structure is cleared by any sound step that had it.
  structure_is_new: now.changed_structure > 0 AND now.body_moved IS NULL
  only_settings_changed: >-
    now.changed_settings > 0 AND now.outlying_change IS NOT NULL AND (now.body_moved_from_base < 0.005) IS TRUE
  # A copy of the base that was only saved again has lost nothing, unless it claims to be a tune.
  # A merge that lost its adapter has the same bytes as such a copy, so only its name tells them apart.
  claims_a_tune: >-
    coalesce(now.step > 1,
      now.saved_again = 0 OR now.domain IS NOT NULL OR contains(lower(now.checkpoint), 'merged'))

ladders:
  tokenizer: [tokenizer_replaced, tokenizer_drift]
  settings: [[tokenizer_replaced, weights_replaced], settings_broke_model]
  arithmetic: [settings_broke_model, config_drift]
  tensors:
    - [dead_tensors, wild_values, weights_rearranged, head_zeroed, head_reinitialised, head_collapsed, input_zeroed]
    - weights_replaced
    - weights_outlying
  fresh: [fresh_tensors, weights_outlying]
  faint_rows: [[head_zeroed, input_zeroed], rows_faint]
  # An adapter may be the whole tune.
  unmerged: [adapter_beside_weights, equals_base]
  same_weights:
    - [config_drift, tokenizer_drift, ending_changed, sampling_changed]
    - equals_base
    - restarted_from_base
  conversion:
    - [tokenizer_replaced, settings_broke_model, dead_tensors, wild_values, norms_shifted, weights_rearranged,
      weights_replaced, tokenizer_garbles, nonfinite_weights, head_zeroed, head_reinitialised, head_collapsed,
      input_zeroed]
    - conversion_broke_model
    - conversion_harmed

rules:
  - name: tokenizer_replaced
    severity: critical
    role: cause
    when: >-
      now.changed_tokenizer > 0 AND prose_hurt IS TRUE
      OR now.changed_token_ids > 0 AND now.input_rows_turned_from_base < 0.5
    message: "The tokenizer does not fit the weights: {evidence.changed_tokenizer}."
    causes: The tokenizer is another model's, or was rebuilt or converted with other ids or merges.
    advice: Copy the tokenizer's files from the model that these weights were trained from.

  - name: settings_broke_model
    severity: critical
    role: cause
    when: >-
      now.changed_arithmetic > 0 AND prose_ruined
      OR adapter_merged IS NOT TRUE AND (structure_is_new AND prose_ruined OR only_settings_changed AND prose_hurt)
    message: >-
      A changed setting has broken the model: {evidence.changed_settings}. Prose loss is
      {now.bits_per_byte_prose:.3f} bits per byte, from {best.bits_per_byte_prose:.3f}.
    causes: The config was edited, or written by a converter or a library that dropped a key.
    advice: Put the setting back.

  - name: dead_tensors
    severity: critical
    role: cause
    when: now.dead_tensors > 0 AND coalesce(now.step, 2) > 1
    message: "Weights are zero, wholly or in long stretches: {evidence.dead_tensors}."
    causes: They were saved from offloaded or uninitialised memory, or a rank's slice was lost.
    advice: Gather the whole model before saving, or convert it again.

  - name: wild_values
    severity: critical
    role: cause
    when: now.wild_tensors > 0 AND (training_blew_up AND now.outlying_change = 0) IS NOT TRUE
    message: "Weights are out of all proportion: {evidence.wild_tensors}."
    causes: A flipped bit, bytes read as another type, a lost scale, or a diverged layer.
    advice: Copy or convert the checkpoint again. If the source has it too, go back a step.

  - name: norms_shifted
    severity: critical
    role: cause
    when: now.negative_norm_share > params.max_negative_norm_share AND training_blew_up IS NOT TRUE AND NOT behaves_as_base
    message: >-
      The normalisation layers are damaged: {now.negative_norm_share:.0%} of the norm weights are
      negative, in a model whose norms start at 1.
    causes: A converter took 1 off each, as is right only for Gemma; or training diverged.
    advice: Compare the norms with the source's.

  - name: weights_rearranged
    severity: critical
    role: cause
    # Neurons may be permuted, or the whole model rotated, with no effect on what it computes.
    when: now.rearranged_tensors > 0 AND prose_unchanged IS NOT TRUE
    message: "Weights are scrambled: values have changed places, and {evidence.rearranged_tensors}."
    causes: >-
      A converter permuted, transposed or misnamed them. For Q and K, it is the other rotary order.
    advice: Convert the checkpoint again, and check how these tensors are mapped.

  - name: weights_replaced
    severity: critical
    role: cause
    # A collapse in mid-run, or a gain on some domain, points to training instead.
    when: >-
      now.layout <> 'peft'
      AND (now.outlying_change > 0 AND prose_ruined OR now.outlying_change > params.drastic_change AND prose_hurt)
      AND (collapsed_in_training OR some_domain_improved) IS NOT TRUE
    message: >-
      Some weights were replaced, and the model is worse: prose loss is {now.bits_per_byte_prose:.3f}
      bits per byte, from {best.bits_per_byte_prose:.3f}, and {evidence.outlying_change}.
    causes: A conversion or a merge got these tensors wrong, unless they alone were trained.
    advice: Check how they were mapped and scaled, or restore them.

  - name: tokenizer_garbles
    severity: critical
    role: cause
    when: now.garbled_share > 0.5
    message: "The tokenizer does not give back the text that it read: {evidence.garbled_share}."
    causes: Its vocabulary, normalizer or decoder was edited, or converted wrong.
    advice: Copy the tokenizer's files from the model that these weights were trained from.

  - name: conversion_broke_model
    severity: critical
    role: cause
    when: only_converted AND prose_ruined
    message: >-
      A conversion or an edit has broken the model: {evidence.ability_fall}. What differs from its base:
      {evidence.changes_from_base}.
    causes: A converter or a quantizer got those parts wrong, or they were edited.
    advice: Make it again from the base, and compare the two by screener diff.

  - name: conversion_harmed
    severity: warning
    role: cause
    when: >-
      only_converted AND fairly_quantized IS NOT TRUE
      AND (prose_hurt OR an_ability_fell
        OR (now.unkept_promises > 0 AND is_mature OR worse(best.domain_loss, params.blame_ratio)) IS TRUE)
    message: >-
      A conversion or an edit has harmed the model: {evidence.ability_fall}. What differs from its base:
      {evidence.changes_from_base}.
    causes: A converter or a quantizer got those parts wrong, or they were edited.
    advice: Make it again from the base, and compare the two by screener diff.

  - name: quantization_cost
    severity: notice
    role: trade_off
    when: (fairly_quantized AND (prose_hurt OR worse(best.domain_loss, params.blame_ratio))) IS TRUE
    message: "Quantization has cost the model some ability: {evidence.ability_fall}."
    causes: That is usual at 4 bits, above all in a small model.
    advice: If it is too much, use more bits or smaller groups.

  - name: same_behaviour
    severity: notice
    when: behaves_as_base AND (now.body_moved_from_base > 0.05 OR now.outlying_change > 0) IS TRUE
    message: The weights differ from the base's, but the model behaves just as the base does.
    causes: Norms were folded into matrices, or neurons were permuted, rotated or rescaled.
    advice: Adapters that were trained on the base will no longer fit.

  - name: copied_tensors
    severity: warning
    when: now.copied_tensors > 0
    message: "Weights that should differ are exact copies: {evidence.copied_tensors}."
    causes: One rank's experts or layers were saved in another's place, or layers were stacked.
    advice: Gather the whole model before saving. A stacked model needs training before use.

  - name: slices_alike
    severity: warning
    when: now.slice_correlation > params.max_slice_correlation + coalesce(base.slice_correlation, 0)
    message: >-
      Equal slices of its matrices are nearly copies, with a correlation of {now.slice_correlation:.2f}:
      {evidence.slice_correlation}.
    causes: Every tensor-parallel rank drew its weights from the same seed, or a narrower model was tiled.
    advice: Give each rank its own seed, and start again. The loss will not show the width that is wasted.

  - name: fresh_tensors
    severity: warning
    when: now.fresh_tensors > 0 AND NOT behaves_as_base
    message: "Weights are as first initialised, in a model that is otherwise trained: {evidence.fresh_tensors}."
    causes: They were missing or misnamed when the model was loaded, and so were drawn afresh.
    advice: Look in the loading log for weights that were newly initialised.

  - name: weights_outlying
    severity: warning
    when: >-
      now.outlying_change > params.drastic_change AND now.layout <> 'peft'
      AND coalesce(NOT within(best.bits_per_byte_prose, 1 + params.rounding), now.step IS NULL)
    message: "Some weights have changed beyond recognition: {evidence.outlying_change}."
    causes: A conversion or a merge got these tensors wrong, unless they alone were trained.
    advice: Check how they were mapped and scaled, or restore them.

  - name: config_drift
    severity: warning
    when: now.changed_arithmetic > 0
    message: "The model computes differently: {evidence.changed_arithmetic}."
    causes: The config was edited, or written by a converter or a library that dropped a key.
    advice: Put the setting back. If it is meant, accept its incident, or set the param accept_step.

  - name: tokenizer_drift
    severity: warning
    when: now.changed_tokenizer > 0 AND (now.input_rows_turned_from_base >= 0.5) IS NOT TRUE
    message: "The tokenizer splits text differently: {evidence.changed_tokenizer}."
    causes: It was rebuilt or converted, or is another model's.
    advice: Copy the tokenizer's files from the model that these weights were trained from.

  - name: ending_changed
    severity: warning
    when: now.changed_ending > 0
    message: "The model may no longer end its turn: {evidence.changed_ending}."
    causes: The tokenizer or the generation config was saved from another model, or left behind.
    advice: Restore chat_template.jinja, tokenizer_config.json and generation_config.json.

  - name: sampling_changed
    severity: warning
    when: now.changed_sampling > 0
    message: "A generation setting will spoil its answers: {evidence.changed_sampling}."
    causes: A setting for a test or for rollouts was saved into generation_config.json.
    advice: Put the setting back.

  - name: rows_lost
    severity: warning
    when: now.lost_rows > 0 AND (now.scored_rows > base.scored_rows) IS NOT TRUE
    message: "The embeddings have fewer rows than they had: {evidence.lost_rows}."
    causes: A resize to len(tokenizer) cut off the padding rows, or the vocabulary was trimmed.
    advice: Resize only to add tokens. Adapters and draft models for the base will no longer fit.

  - name: rows_faint
    severity: warning
    when: >-
      now.faint_input_share > params.max_faint_share + coalesce(base.faint_input_share, 0)
      OR (now.faint_input_share > 0 AND base.faint_input_share = 0) IS TRUE
    message: "Common words have next to no input row: {evidence.faint_input_share}."
    causes: The rows were left uninitialised by a resize or a merge, or decayed unused.
    advice: Restore the input matrix.

  - name: equals_base
    severity: warning
    role: symptom
    when: now.equals_base > 0 AND claims_a_tune
    message: "Any tune is lost: the weights are equal to those of its base, {evidence.equals_base}."
    causes: The adapter was not loaded before the merge, or the base was saved in the tune's place.
    advice: Merge or save again, and look in the log for keys that went unused.

  - name: restarted_from_base
    severity: warning
    role: symptom
    when: >-
      now.body_moved_from_base < params.restart_ratio * previous.body_moved_from_base
      AND now.step > previous.step AND now.stage = previous.stage
      AND coalesce(now.duplicate, 0) + coalesce(now.mixed_tensors, 0) = 0
    message: >-
      The weights have gone back towards the base: they lie {now.body_moved_from_base:.2%} from it,
      after {previous.body_moved_from_base:.2%}.
    causes: A resume restored the step and the optimizer, but not the weights.
    advice: Resume again from the last good checkpoint, and check that its weights load.

  - name: float16_overflow
    severity: warning
    when: now.declares_float16 > 0 AND now.largest_activation > 65504
    message: >-
      The model will overflow in float16, which its config asks for: activations reach
      {now.largest_activation:.3g}, past 65,504.
    causes: The model was trained in bfloat16 or float32, and cast.
    advice: Save and serve it in bfloat16.
