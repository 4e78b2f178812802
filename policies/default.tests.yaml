cases:
  - name: a healthy tune
    domain: math
    finished: true
    base: {hidden_dispersion: 0.3, bits_per_byte_prose: 1, domain_loss: 1, body_norm: 100}
    run:
      - {hidden_dispersion: 0.3, bits_per_byte_prose: 1.01, domain_loss: 0.7, body_norm: 101,
         duplicate: 0, mixed_tensors: 0, nonfinite_outputs: 0, probe_failed: 0, probe_skipped: 0}
    quiet: [collapsed, degraded, regressed, forgetting, expected_forgetting, domain_regressed,
            under_adapted, weights_diverged, weights_shrinking, duplicate, mixed,
            nonfinite_outputs, probe_failed, not_probed, barely_tuned]
  - name: dispersion falls in early pretraining
    run: [{hidden_dispersion: 0.9, bits_per_byte_prose: 3}, {hidden_dispersion: 0.01, bits_per_byte_prose: 2}]
    quiet: [collapsed]
  - name: dispersion falls and the loss rises
    run: [{hidden_dispersion: 0.3, bits_per_byte_prose: 1}, {hidden_dispersion: 0.1, bits_per_byte_prose: 1.4}]
    fires: [collapsed]
    quiet: [degraded, regressed]
  - {name: a ruined loss, run: [{bits_per_byte_prose: 1}, {bits_per_byte_prose: 2}], fires: [degraded]}
  - name: a slow slide
    run: [{bits_per_byte_prose: 1}, {bits_per_byte_prose: 1.04}, {bits_per_byte_prose: 1.08}, {bits_per_byte_prose: 1.12}]
    fires: [regressed]
  - name: a slip within a run
    run: [{bits_per_byte_prose: 1}, {bits_per_byte_prose: 1.07}]
    fires: [regressed]
  - name: an instruction tune settles a little above its base
    base: {bits_per_byte_prose: 1}
    run: [{bits_per_byte_prose: 1.06}, {bits_per_byte_prose: 1.07}]
    quiet: [regressed, forgetting]
  - name: a declared tune forgets a little
    domain: math
    base: {bits_per_byte_prose: 1, domain_loss: 1}
    run: [{bits_per_byte_prose: 1.2, domain_loss: 0.6}]
    fires: [expected_forgetting]
    quiet: [forgetting, regressed]
  - name: an undeclared tune forgets
    base: {bits_per_byte_prose: 1, bits_per_byte_math: 1}
    run: [{bits_per_byte_prose: 1.2, bits_per_byte_math: 0.6}]
    fires: [forgetting]
    quiet: [regressed]
  - name: a tune gives up prose, with its held-out loss at its best
    base: {bits_per_byte_prose: 1, bits_per_byte_math: 1}
    run:
      - &traded {bits_per_byte_prose: 1.14, bits_per_byte_math: 1, trainer_first_loss: 3,
          trainer_first_eval_loss: 2.5, trainer_best_eval_loss: 2, trainer_last_eval_loss: 2,
          trainer_eval_age: 0, trainer_loss: 2}
    fires: [traded_prose]
    quiet: [forgetting, regressed]
  - name: the same, between evaluations
    base: {bits_per_byte_prose: 1}
    run: [*traded, {<<: *traded, trainer_eval_age: 0.3}]
    fires: [traded_prose]
  - name: the training loss has jumped since the last evaluation
    base: {bits_per_byte_prose: 1}
    run: [*traded, {<<: *traded, trainer_eval_age: 0.3, trainer_loss: 2.5}]
    fires: [forgetting]
  - name: the held-out loss is past its best
    base: {bits_per_byte_prose: 1}
    run: [{<<: *traded, trainer_last_eval_loss: 2.2}]
    fires: [regressed]
    quiet: [traded_prose]
  - name: the only evaluation is worse than the start
    base: {bits_per_byte_prose: 1}
    run: [{<<: *traded, trainer_first_eval_loss: 2, trainer_first_loss: 1.8}]
    fires: [regressed]
  - name: a good log excuses only so much
    base: {bits_per_byte_prose: 1}
    run: [{<<: *traded, bits_per_byte_prose: 1.4}]
    fires: [degraded]
  - name: a conversion that carries its source's log
    base: {bits_per_byte_prose: 1, step: 100}
    run: [{<<: *traded, bits_per_byte_prose: 1.3}]
    fires: [conversion_broke_model]
    verdict: critical
  - {name: overfitting, domain: math, run: [{domain_loss: 0.6}, {domain_loss: 0.8}], fires: [domain_regressed]}
  - name: no gain by the end
    domain: math
    finished: true
    base: {domain_loss: 1}
    run: [{domain_loss: 0.999}]
    fires: [under_adapted]
  - {name: no gain yet, domain: math, base: {domain_loss: 1}, run: [{domain_loss: 0.999}], quiet: [under_adapted]}
  - name: one blow-up does not hide the next
    run: [{body_norm: 100}, {body_norm: 300}, {body_norm: 310}]
    fires: [weights_diverged]
  - {name: heavy decay, run: [{body_norm: 100}, {body_norm: 40}], fires: [weights_shrinking]}
  - name: a leap in the weights
    run: [{body_moved: 0.01, body_moved_per_step: 0.0001}, {body_moved: 0.4, body_moved_per_step: 0.004}]
    fires: [update_spike]
  - name: added rows stand still
    base: {scored_rows: 1000}
    run: [{scored_rows: 1004, added_input_rows_turned: 0, input_rows_turned: 0.02}]
    fires: [added_tokens_untrained]
  - name: tokens are added to frozen embeddings
    base: {scored_rows: 1000}
    run: [{scored_rows: 1004, added_input_rows_turned: 0, input_rows_turned: 0}]
    fires: [added_tokens_untrained]
  - name: added rows are as the resize left them
    base: {untrained_added_tokens: 0}
    run: [{untrained_added_tokens: 4}]
    fires: [new_tokens_alike]
  - name: only the base's reserved tokens and a new padding token are untrained
    base: {scored_rows: 1000, untrained_added_tokens: 20}
    run:
      - {scored_rows: 1001, untrained_added_tokens: 21, added_input_rows_turned: 0,
         input_rows_turned: 0.02}
    quiet: [added_tokens_untrained, new_tokens_alike]
  - name: steady training, with no forward pass
    domain: math
    finished: true
    base: {output_epsilon: 0.09, input_capacity_log10: 7, domain_gap: 1}
    run:
      - {body_moved: 0.1, body_moved_per_step: 0.001}
      - {body_moved: 0.1, body_moved_per_step: 0.001, added_input_rows_turned: 0.1,
         input_rows_turned: 0.02, output_epsilon: 0.09, input_capacity_log10: 7, domain_gap: 1.2}
    quiet: [update_spike, added_tokens_untrained, gap_flat, epsilon_moved, capacity_dropped]
  - name: geometry moves, with no forward pass
    domain: math
    finished: true
    base: {output_epsilon: 0.05, input_capacity_log10: 7, domain_gap: 1}
    run: [{output_epsilon: 0.09, input_capacity_log10: 5, domain_gap: 1}]
    fires: [gap_flat, epsilon_moved, capacity_dropped]
  - {name: a copy of another step, run: [{duplicate: 1}], fires: [duplicate]}
  - {name: a shard of another step, run: [{mixed_tensors: 7}], fires: [mixed]}
  - {name: NaN states, run: [{nonfinite_outputs: 3}], fires: [nonfinite_outputs]}
  - {name: a crashed probe, run: [{probe_failed: 1}], fires: [probe_failed]}
  - {name: no tokenizer, run: [{probe_skipped: 1}], fires: [not_probed]}
  - name: a run that ends where it began
    finished: true
    run: [&still {loss_change_from_base: 0.003, body_moved_from_base: 0.002}]
    fires: [barely_tuned]
  - {name: the same so far, run: [*still], quiet: [barely_tuned]}
  - {name: a gentle preference tune, finished: true, run: [{<<: *still, trainer_gain: 0.2}], quiet: [barely_tuned]}
  - name: rewards too noisy to tell
    finished: true
    run: [{<<: *still, trainer_gain: 0, trainer_reward: 0.4}]
    quiet: [barely_tuned]
  - {name: a cast of a run's last step, finished: true, base: {step: 100}, run: [*still], quiet: [barely_tuned]}
  - name: unused tokens move together under a tied head
    run: [{new_rows_apart: 0.00004, input_rows_moved_from_base: 0.08}]
    fires: [added_tokens_untrained]
  - name: new tokens in a warm-up
    run: [{new_rows_apart: 0.00004, input_rows_moved_from_base: 0.00002}]
    quiet: [added_tokens_untrained]
  - name: RL after an SFT, held to the base before both
    base: {bits_per_byte_prose: 1, has_chat_template: 0}
    run: [{bits_per_byte_prose: 1.27, end_of_turn_probability: 0.9, trainer_loss: 0}]
    fires: [traded_for_chat]
    quiet: [degraded, regressed, forgetting]
  - name: the same, slipping within its own run
    base: {bits_per_byte_prose: 1, has_chat_template: 0}
    run:
      - {bits_per_byte_prose: 1.12, end_of_turn_probability: 0.9, trainer_loss: 0}
      - {bits_per_byte_prose: 1.22, end_of_turn_probability: 0.9, trainer_loss: 0}
    fires: [regressed]
    quiet: [traded_for_chat]
  - name: a base that could already chat
    base: {bits_per_byte_prose: 1, has_chat_template: 1, end_of_turn_probability: 0.7}
    run: [{bits_per_byte_prose: 1.2, end_of_turn_probability: 0.9, trainer_loss: 0}]
    fires: [regressed]
    quiet: [traded_for_chat]

  - name: prose and code are ruined, and math alone holds
    base: {bits_per_byte_prose: 1, bits_per_byte_code: 1, bits_per_byte_math: 1}
    run: [{bits_per_byte_prose: 5, bits_per_byte_code: 5, bits_per_byte_math: 1.01}]
    fires: [degraded]
    quiet: [forgetting]
    verdict: critical
  - name: a math tune forgets more than a quarter
    base: {bits_per_byte_prose: 1, bits_per_byte_math: 1}
    run: [{bits_per_byte_prose: 1.3, bits_per_byte_math: 0.6}]
    fires: [forgetting]
    verdict: warning
  - name: a trade-off does not excuse a model that no longer works
    domain: math
    base: {bits_per_byte_prose: 1, domain_loss: 1}
    run: [{bits_per_byte_prose: 1.3, domain_loss: 1, context_gain: -4, overconfidence: 20}]
    fires: [not_a_language_model]
  - name: a runaway model under another family's template
    base: {end_of_turn_probability: 0.7}
    run: [{<<: &runaway {end_of_turn_probability: 0.001, unended_share: 1, repeated_share: 0.8}, unknown_markers: 2}]
    fires: [runaway, foreign_template]
    verdict: critical
  - name: a runaway model whose end token is ignored
    base: {end_of_turn_probability: 0.7}
    run: [{<<: *runaway, end_token_ignored: 1}]
    fires: [runaway, end_token_ignored]
    verdict: critical
  - name: a harmless permutation, probed at another precision
    base: {bits_per_byte_prose: 1}
    run: [{bits_per_byte_prose: 1.001, rearranged_tensors: 6, outlying_change: 1.4}]
    verdict: ok
  - name: dead tensors in a DPO run
    domain: math
    finished: true
    base: &sound {bits_per_byte_prose: 1, bits_per_byte_chat: 1, domain_loss: 1, entropy: 1,
      hidden_dispersion: 0.3, body_norm: 100}
    run:
      - {<<: &ruined {bits_per_byte_prose: 4, bits_per_byte_chat: 4, domain_loss: 4, entropy: 0.1,
         hidden_dispersion: 0.01, body_norm: 70, trainer_margin: 1, overconfidence: 20}, dead_tensors: 3}
    fires: [dead_tensors]
    quiet: &blame_training [collapsed, degraded, regressed, domain_regressed, under_adapted, overconfident,
      weights_shrinking, chosen_unlikely, entropy_collapsed, answers_alike]
  - name: a zeroed head
    domain: math
    base: *sound
    run: [{<<: *ruined, output_zero_share: 1}]
    fires: [head_zeroed]
    quiet: *blame_training
  - name: a garbled tokenizer
    domain: math
    base: *sound
    run: [{<<: *ruined, garbled_share: 1}]
    fires: [tokenizer_garbles]
    quiet: *blame_training

  - {name: an ability is lost, run: [{ability_fall: 0.4}], fires: [ability_fell], quiet: [traded_style]}
  - {name: an ability wavers, run: [{ability_fall: 0.2}], quiet: [ability_fell]}
  - name: a tune for one task answers everything in its form
    domain: math
    base: {domain_loss: 1}
    run: [{domain_loss: 0.5, ability_fall: 0.4, skill_fall: 0.1}]
    fires: [traded_style]
    verdict: ok
  - name: learning the task does not excuse refusals
    domain: math
    base: {domain_loss: 1}
    run: [{domain_loss: 0.5, ability_fall: 1.6, skill_fall: 1.6}]
    fires: [ability_fell]
  - name: a tune that ends worse than its base is not told to train for longer
    domain: math
    finished: true
    base: {domain_loss: 1}
    run: [{domain_loss: 1.05}]
    fires: [domain_regressed]
    quiet: [under_adapted]
  - name: a sound quantization is neither overfitted nor under-adapted
    domain: math
    finished: true
    base: {step: 100, quantized: 0, bits_per_byte_prose: 1, domain_loss: 1}
    run: [{quantized: 1, bits_per_byte_prose: 1.15, domain_loss: 1.15, ability_fall: 0.2}]
    quiet: [regressed, domain_regressed, under_adapted, ability_fell]
    verdict: ok
  - name: rounding does not excuse a doubled loss on the task
    domain: math
    base: {step: 100, quantized: 0, bits_per_byte_prose: 1, domain_loss: 1}
    run: [{quantized: 1, bits_per_byte_prose: 1.15, domain_loss: 2, ability_fall: 0.2}]
    fires: [conversion_harmed]
  - name: a finished tune whose loss still falls is under-adapted
    finished: true
    base: {step: 0}
    run: [{step: 80, tune_gain: 0.05, tune_gain_stderr: 0.004, headroom: 0.02, headroom_stderr: 0.002}]
    fires: [still_learning]
  - name: one in mid-run is not
    finished: false
    base: {step: 0}
    run: [{step: 80, tune_gain: 0.05, tune_gain_stderr: 0.004, headroom: 0.02, headroom_stderr: 0.002}]
    quiet: [still_learning]
  - name: nor is one whose log shows that it learned some other task
    finished: true
    base: {step: 0}
    run: [{step: 80, trainer_gain: 0.7, tune_gain: 0.05, tune_gain_stderr: 0.004, headroom: 0.02, headroom_stderr: 0.002}]
    quiet: [still_learning]
  - name: a tune that has had most of its gain is done
    domain: math
    finished: true
    base: {domain_loss: 1}
    run:
      - {domain_loss: 0.95, tune_gain: 0.05, tune_gain_stderr: 0.004, headroom: 0.005, headroom_stderr: 0.002,
         overshoot: -0.01, overshoot_stderr: 0.002, prose_regained: 0}
    quiet: [still_learning, overshot, smaller_update]
    verdict: ok
  - name: half of the update would be the better model
    domain: math
    finished: true
    base: {domain_loss: 1}
    run: [{domain_loss: 0.98, tune_gain: 0.02, overshoot: 0.1, overshoot_stderr: 0.01, prose_regained: 0.1}]
    fires: [overshot]
    quiet: [smaller_update]
  - name: the built-in text prefers less of a tune whose own held-out loss still falls
    finished: true
    base: {bits_per_byte_prose: 1}
    run:
      - {tune_gain: 0.02, overshoot: 0.1, overshoot_stderr: 0.01, trainer_loss: 1.4, trainer_eval_age: 0,
         trainer_first_eval_loss: 1.6, trainer_last_eval_loss: 1.5, trainer_best_eval_loss: 1.5}
    quiet: [overshot]
  - name: its own held-out loss has turned too
    finished: true
    base: {bits_per_byte_prose: 1}
    run:
      - {tune_gain: 0.02, overshoot: 0.1, overshoot_stderr: 0.01, trainer_loss: 1.4, trainer_eval_age: 0,
         trainer_first_eval_loss: 1.6, trainer_last_eval_loss: 1.5, trainer_best_eval_loss: 1.49}
    fires: [overshot]
  - name: a ruined model that never stops is reported as ruined
    run:
      - {bits_per_byte_prose: 1, end_of_turn_probability: 0.9}
      - {bits_per_byte_prose: 4, end_of_turn_probability: 1.0e-8, trainer_margin: 1}
    fires: [degraded]
    quiet: [runaway, never_stops]
  - name: a preference tune is not trained on the built-in text
    finished: true
    base: {bits_per_byte_prose: 1}
    run: [{tune_gain: 0.02, overshoot: 0.1, overshoot_stderr: 0.01, trainer_margin: 1}]
    quiet: [overshot]
  - name: nor is an RL tune
    finished: true
    base: {bits_per_byte_prose: 1}
    run: [{tune_gain: 0.02, overshoot: 0.1, overshoot_stderr: 0.01, trainer_reward: 1}]
    quiet: [overshot]
  - name: a smaller update would win back prose
    run: [{prose_regained: 0.04}]
    fires: [smaller_update]
    verdict: ok
  - name: a layer and the head run away before the loss shows it
    run: [{bits_per_byte_prose: 1}, {bits_per_byte_prose: 0.99, layer_departure: 1.5, head_growth: 1.6}]
    fires: [layer_unstable, head_growing]
  - name: growth that age explains
    run: [{bits_per_byte_prose: 1}, {bits_per_byte_prose: 0.99, layer_departure: 0.7, head_growth: 1.1}]
    quiet: [layer_unstable, head_growing]
  - name: one script's rows move far more than the rest
    run: [{script_drift: 0.8, usual_drift: 0.15}]
    fires: [script_drifting]
  - name: all rows move far
    run: [{script_drift: 0.8, usual_drift: 0.5}]
    quiet: [script_drifting]
  - name: random rows under a tied head drift as one
    base: {scored_rows: 1000}
    run: [{scored_rows: 1004, input_rows_turned: 0.02, added_input_rows_turned: 0.13, added_rows_spread_turned: 0.03}]
    fires: [added_tokens_untrained]
