cases:
  - name: a healthy tune
    base: {bits_per_byte_prose: 1, faint_input_share: 0}
    run:
      - {body_moved_from_base: 0.01}
      - {bits_per_byte_prose: 1.05, context_gain: 2.3, overconfidence: 1.6, garbled_share: 0,
         dead_tensors: 0, wild_tensors: 0, copied_tensors: 0, fresh_tensors: 0, lost_rows: 0,
         negative_norm_share: 0.001, faint_input_share: 0, changed_settings: 1, changed_ending: 0,
         changed_arithmetic: 0, changed_tokenizer: 0, changed_token_ids: 0, equals_base: 0,
         outlying_change: 0.08, rearranged_tensors: 0, body_moved_from_base: 0.012,
         declares_float16: 0, largest_activation: 100000}
    quiet: [tokenizer_replaced, settings_broke_model, dead_tensors, wild_values, norms_shifted,
            weights_rearranged, weights_replaced, not_a_language_model, overconfident,
            tokenizer_garbles, copied_tensors, fresh_tensors, weights_outlying, config_drift,
            tokenizer_drift, ending_changed, rows_lost, rows_faint, equals_base,
            restarted_from_base, float16_overflow]
  - name: odd tensors
    run:
      - {dead_tensors: 2, wild_tensors: 1, negative_norm_share: 0.5, copied_tensors: 4,
         fresh_tensors: 7, faint_input_share: 0.1}
    fires: [dead_tensors, wild_values, norms_shifted, copied_tensors, fresh_tensors, rows_faint]
  - {name: matrices that start at zero, run: [{step: 0, dead_tensors: 2}], quiet: [dead_tensors]}
  - name: shifted ids, with no forward pass
    run: [{changed_tokenizer: 1, changed_token_ids: 1, input_rows_turned_from_base: 0}]
    fires: [tokenizer_replaced]
    quiet: [tokenizer_drift]
  - name: a new vocabulary with new rows
    run: [{changed_tokenizer: 1, changed_token_ids: 1, input_rows_turned_from_base: 0.98}]
    quiet: [tokenizer_replaced, tokenizer_drift]
  - name: small changes to the side files
    run:
      - {changed_tokenizer: 1, changed_arithmetic: 1, changed_ending: 1, lost_rows: 1,
         garbled_share: 1, declares_float16: 1, largest_activation: 70000}
    fires: [tokenizer_drift, config_drift, ending_changed, rows_lost, tokenizer_garbles,
            float16_overflow]
  - name: padding rows make way for new tokens
    base: {scored_rows: 1000}
    run: [{lost_rows: 1, scored_rows: 1004}]
    quiet: [rows_lost]
  - name: a setting that ruins the loss
    base: {bits_per_byte_prose: 1}
    run: [{bits_per_byte_prose: 2, changed_arithmetic: 1, changed_settings: 1}]
    fires: [settings_broke_model]
    quiet: [config_drift]
  - {name: the other rotary order, run: [{rearranged_tensors: 4}], fires: [weights_rearranged]}
  - name: neurons permuted to no effect
    base: {bits_per_byte_prose: 1}
    run: [{bits_per_byte_prose: 1, rearranged_tensors: 6}]
    quiet: [weights_rearranged]
  - name: a tensor of another model
    base: {bits_per_byte_prose: 1}
    run: [{bits_per_byte_prose: 1.2, outlying_change: 1.4}]
    fires: [weights_replaced]
    quiet: [weights_outlying]
  - name: the same, at little cost
    base: {bits_per_byte_prose: 1}
    run: [{bits_per_byte_prose: 1.02, outlying_change: 1.4}]
    fires: [weights_outlying]
  - name: a merged adapter that learnt code
    base: {bits_per_byte_prose: 1, bits_per_byte_code: 1}
    run: [{bits_per_byte_prose: 1.3, bits_per_byte_code: 0.7, outlying_change: 0.2}]
    quiet: [weights_replaced, weights_outlying]
  - {name: a lost tune, run: [{equals_base: 1}], fires: [equals_base]}
  - {name: the first step of a warm-up, run: [{step: 1, equals_base: 1}], quiet: [equals_base]}
  - name: a resume that loaded no weights
    run: [{body_moved_from_base: 0.02}, {body_moved_from_base: 0.008}]
    fires: [restarted_from_base]

  - name: a quantizer got its zero points wrong
    base: &float {step: 100, quantized: 0, bits_per_byte_prose: 1}
    run: [{quantized: 1, bits_per_byte_prose: 4, ability_fall: 1}]
    fires: [conversion_broke_model]
    quiet: [conversion_harmed, quantization_cost]
  - name: four bits
    base: *float
    run: [{quantized: 1, bits_per_byte_prose: 1.15, ability_fall: 0.2}]
    fires: [quantization_cost]
    quiet: [conversion_harmed, conversion_broke_model]
  - name: a quantization that keeps its prose and loses a language
    base: *float
    run: [{quantized: 1, bits_per_byte_prose: 1.05, ability_fall: 0.4}]
    fires: [conversion_harmed]
  - name: training is not taken for a conversion
    base: {quantized: 0, bits_per_byte_prose: 1}
    run: [{quantized: 0, bits_per_byte_prose: 4, ability_fall: 1, changed_tensor_share: 0.1}]
    quiet: [conversion_harmed, conversion_broke_model]
  - name: norms folded into the next matrix
    run: [{fresh_tensors: 60, body_moved_from_base: 1.4, loss_change_from_base: 0, ability_change_from_base: 0}]
    fires: [same_behaviour]
    verdict: ok
  - name: the same weights, with other behaviour
    run: [{fresh_tensors: 60, body_moved_from_base: 1.4, loss_change_from_base: 0, ability_change_from_base: 0.1}]
    fires: [fresh_tensors]
    quiet: [same_behaviour]
  - {name: top_k of 1, run: [{changed_sampling: 1, equals_base: 1}], fires: [sampling_changed], quiet: [equals_base]}
  - {name: a tune's own temperature, run: [{changed_sampling: 0}], quiet: [sampling_changed]}
  - name: tensor-parallel ranks shared a seed
    run: [{slice_correlation: 0.9}]
    fires: [slices_alike]
  - name: a tune is not blamed for its base's slices
    base: {slice_correlation: 0.9}
    run: [{slice_correlation: 0.9}]
    quiet: [slices_alike]
