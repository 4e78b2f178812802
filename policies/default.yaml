# Broken, collapsed and under-adapted checkpoints. docs/validation.md has each rule's record.

extends: [chat]

params:
  # Halved dispersion alone flagged 31 of 228 healthy pilot checkpoints; with the loss too, none.
  collapse_ratio: 0.5
  collapse_loss_ratio: 1.02
  # No healthy pilot checkpoint had twice the norm of the one before.
  growth_ratio: 2.0
  # Against the best, which may be the base: a good instruction tune stands 6.7% above its base.
  regression_ratio: 1.10
  # Against the run's recent level: in tiny runs, 11% on held-out text read as 7% on the built-in.
  slip_ratio: 1.05
  degradation_ratio: 1.25
  # Ordinary math tunes raised prose loss by 11 to 26%, and a sound SFT of pythia-70m by 23%.
  forgetting_allowance: 1.35
  # Past this, another domain that holds no longer keeps a ruined loss from being critical.
  forgetting_limit: 1.5
  # A domain's loss this near its best is still being learned; the probe's error is under 2%.
  domain_slack: 1.02
  # On the built-in math text, proper tunes gained 1 to 6% and starved ones 0 to 2%. Your own
  # held-out text shows several times the gain, so raise this if you give some.
  adaptation_target: 0.01
  # Of the gain so far. A straight line gives 0.5; sound pilot tunes gave 0.17 at most.
  headroom_share: 0.25
  ample_gain: 0.2
  max_overshoot: 0.02
  # Both are growth beyond what the run's age explains.
  max_layer_departure: 1.0
  max_head_growth: 1.4
  # Of the rows' size, and as a multiple of how far Latin words' rows moved.
  max_script_drift: 0.5
  script_drift_ratio: 3.0
  # Starved tunes moved up to 0.5%, and tiny ones with nothing left to learn 5%.
  least_movement: 0.01
  # No healthy pilot checkpoint fell under 0.8 of the previous norm.
  shrink_ratio: 0.8
  shrink_from_peak_ratio: 0.5
  # Five times the earlier pace caught 4 of 4 pilot blow-ups and none of 164 healthy intervals.
  update_spike_ratio: 5.0
  # Untrained added rows moved under 1% as far as the others, in 8 of 8 pilot runs.
  added_rows_ratio: 0.01
  # Under a tied head such rows do move, but together: they stayed 0.00004 apart, and trained ones 0.04.
  twin_rows_apart: 0.001
  # Rows that were drawn at random turned 0.21 as far among themselves as in all; trained ones 0.96.
  added_spread_ratio: 0.4
  # The stand-ins for a forward pass. A third of their firings were false, so they are notices.
  gap_target: 0.01
  epsilon_change: 0.10
  capacity_drop_log10: 1.0

meanings:
  collapse_ratio: The share of its peak under which hidden dispersion has collapsed.
  collapse_loss_ratio: The multiple of its best that the prose loss must also pass in a collapse.
  growth_ratio: The factor by which the weights' norm may grow from one save to the next.
  regression_ratio: The multiple of its best from which a loss gets a warning.
  slip_ratio: The multiple of its recent level from which the prose loss gets a warning.
  degradation_ratio: The multiple of its best from which the prose loss is critical.
  forgetting_allowance: The multiple of its best that the prose loss may reach with only a notice, while the tune gains at its task.
  forgetting_limit: The multiple of its best that the prose loss may reach with only a warning, while another domain holds.
  domain_slack: The multiple of its best within which a domain's loss counts as holding.
  adaptation_target: The share of the base's loss on its task that a finished tune must have gained.
  headroom_share: A tune stopped too soon if more of its update would add this share of its gain.
  ample_gain: The gain in the trainer's log from which the built-in text no longer says whether the tune went far enough.
  max_overshoot: The share of its loss that a smaller update may save, before the tune has gone too far.
  max_layer_departure: The `layer_departure` from which a layer counts as unstable.
  max_head_growth: The `head_growth` from which the output head counts as growing too fast.
  max_script_drift: How far the rows of one script's tokens may drift, as a share of their size.
  script_drift_ratio: How many times as far as the rows of Latin words a script's rows must also have drifted.
  least_movement: The relative distance from its base under which a tune may have learnt too little.
  shrink_ratio: The share of the previous save's norm under which the weights count as shrinking.
  shrink_from_peak_ratio: The share of their peak norm under which the weights count as shrinking.
  update_spike_ratio: The multiple of their earlier pace at which the weights' movement is a spike.
  added_rows_ratio: Added tokens are untrained if their rows turn by only this share of what the others do.
  twin_rows_apart: Added tokens are untrained if their rows lie closer together than this.
  added_spread_ratio: Added tokens are untrained if under this share of their rows' turning sets them apart.
  gap_target: The share by which a finished tune's dispersion gap should exceed its base's.
  epsilon_change: The share by which ε may move from one save to the next.
  capacity_drop_log10: The powers of ten by which capacity may fall from one save to the next.

define:
  states_collapsed: >-
    now.hidden_dispersion < params.collapse_ratio * peak.hidden_dispersion
    AND NOT within(best.bits_per_byte_prose, params.collapse_loss_ratio)
  collapsed_in_training: now.step > 0 AND states_collapsed
  # A model that gains or loses layers or experts rightly changes its norm with them.
  resized: >-
    now.parameters <> coalesce(previous.parameters, base.parameters)
    AND coalesce(now.body_moved, now.body_moved_from_base) IS NULL
  norm_jumped: >-
    now.body_norm > params.growth_ratio * coalesce(previous.body_norm, base.body_norm)
    AND prose_improved IS NOT TRUE AND resized IS NOT TRUE AND NOT behaves_as_base
  # Odd values in such a model come from its training, which `collapsed` or `weights_diverged` reports.
  training_blew_up: >-
    coalesce(now.body_moved, now.body_moved_from_base) > 0.3 AND (states_collapsed OR norm_jumped)
  prose_slipped: worse(recent.bits_per_byte_prose, params.slip_ratio)
  prose_worse: worse(best.bits_per_byte_prose, params.regression_ratio) OR prose_slipped IS TRUE
  within_allowance: within(best.bits_per_byte_prose, params.forgetting_allowance)
  domain_learned: within(base.domain_loss, 1 - params.adaptation_target)
  domain_holds: within(best.domain_loss, params.domain_slack) OR domain_learned
  another_domain_holds: >-
    domain_holds OR within(best.bits_per_byte_math, params.domain_slack)
    OR within(best.bits_per_byte_code, params.domain_slack)
  # The trainer logs only means, so its losses cannot be paired.
  held_out_loss_rose: now.trainer_last_eval_loss > params.domain_slack * now.trainer_best_eval_loss
  # One evaluation is always the best, so it must also lie below where training began.
  held_out_loss_fell: >-
    now.trainer_last_eval_loss < now.trainer_first_eval_loss
    OR coalesce(now.trainer_last_eval_loss < now.trainer_first_loss, true)
  # Between evaluations, the training loss stands in for the held-out one.
  evaluation_is_current: >-
    now.trainer_eval_age = 0
    OR now.trainer_eval_age < 0.5 AND worse(recent.trainer_loss, params.regression_ratio) IS NOT TRUE
  # With no task named, this says more about the task than the built-in text does.
  held_out_loss_is_best: >-
    evaluation_is_current AND now.trainer_last_eval_loss <= now.trainer_best_eval_loss
    AND now.trainer_last_eval_loss < now.trainer_first_eval_loss
  learned_to_chat: >-
    now.trainer_loss IS NOT NULL AND now.end_of_turn_probability > 0.5
    AND (base.has_chat_template = 0 OR base.end_of_turn_probability < 0.1)
  # The noisier the trainer's log, the less the losses must change for a tune to count.
  least_loss_change: >-
    params.adaptation_target * CASE WHEN rl_tune THEN 0.2
      WHEN now.trainer_gain IS NULL OR now.trainer_eval_age IS NULL THEN 0.5 ELSE 1 END
  # A merged model shows no sign of training, but the user may have asked for its line.
  tune_has_ended: >-
    now.finished AND (was_trained OR now.domain IS NOT NULL OR now.line_tokens IS NOT NULL) AND only_converted IS NOT TRUE
    AND base.checkpoint IS NOT NULL
  # The built-in text says little of a task of the user's own, on which the log shows a large gain.
  task_is_in_view: now.domain IS NOT NULL OR coalesce(now.trainer_gain < params.ample_gain, true)
  still_falling: >-
    now.tune_gain > 2 * now.tune_gain_stderr
    AND (now.headroom > greatest(params.headroom_share * now.tune_gain, 2 * now.headroom_stderr)
      OR now.tune_gain < params.adaptation_target AND now.headroom > now.headroom_stderr
        AND (now.trainer_gain < params.adaptation_target) IS TRUE)
  # The loss falls from the base and then rises, so a smaller update is the better model.
  went_too_far: >-
    now.overshoot > 2 * now.overshoot_stderr
    AND (1 - now.tune_gain) * (1 - now.overshoot) < 1 - params.adaptation_target
  gap_did_not_rise: now.finished AND now.domain_gap < (1 + params.gap_target) * base.domain_gap
  epsilon_changed: >-
    abs(now.output_epsilon / coalesce(previous.output_epsilon, base.output_epsilon) - 1) > params.epsilon_change
  capacity_fell: >-
    (now.input_capacity_log10
      < coalesce(previous.input_capacity_log10, base.input_capacity_log10) - params.capacity_drop_log10) IS TRUE

ladders:
  prose: [collapsed, expected_forgetting, traded_prose, traded_for_chat, forgetting, degraded, regressed]
  ruin: [[collapsed, degraded], [states_alike, not_a_language_model, outputs_collapsed, domain_regressed, ability_fell, under_adapted]]
  # A ruined model does not stop either, and its end token is not to blame.
  gibberish: [[collapsed, degraded], [runaway, never_stops, loops, rollouts_unended]]
  unstable: [[collapsed, degraded], [layer_unstable, head_growing]]
  scale: [overshot, [under_adapted, smaller_update]]
  abilities: [traded_style, ability_fell]
  lacking: [[ability_fell, conversion_harmed], promise_unkept]
  wrong_way: [[ability_fell, domain_regressed], [under_adapted, barely_tuned]]
  quantized: [quantization_cost, [forgetting, regressed, domain_regressed]]
  no_gain: [equals_base, [under_adapted, barely_tuned]]
  unfinished: [[equals_base, ability_fell, under_adapted], still_learning, barely_tuned]
  jump: [[weights_diverged, duplicate, mixed], update_spike]
  new_tokens: [untrained_tokens, added_tokens_untrained, new_tokens_alike]
  adapter_alone: [adapter_without_base, [no_head, not_probed]]

rules:
  - name: collapsed
    severity: critical
    role: symptom
    when: states_collapsed
    message: >-
      The model has collapsed: it now represents different words almost alike. Hidden dispersion is
      {now.hidden_dispersion:.3g}, from a peak of {peak.hidden_dispersion:.3g}, and prose loss is
      {now.bits_per_byte_prose:.3f} bits per byte, from a best of {best.bits_per_byte_prose:.3f}.
    causes: The learning rate or weight decay is too high, or the labels or an extra loss are wrong.
    advice: Resume from the last good checkpoint at a lower learning rate, and inspect the batches.

  - name: degraded
    severity: critical
    role: symptom
    when: worse(best.bits_per_byte_prose, params.degradation_ratio)
    message: >-
      The model has become much worse at ordinary text: prose loss is {now.bits_per_byte_prose:.3f}
      bits per byte, from a best of {best.bits_per_byte_prose:.3f}.
    causes: A loss spike, corrupt or repeated data, or weights damaged in saving or conversion.
    advice: Resume from the last good checkpoint, and look at the training loss around this step.

  - name: ability_fell
    severity: warning
    role: symptom
    when: an_ability_fell
    message: >-
      The model has lost ability in {evidence.fallen_abilities}: {evidence.ability_fall}.
      {evidence.sample_answers}
    causes: >-
      Training on spoilt or narrow data, or at too high a learning rate, usually does this.
      {evidence.ability_suspects}
    advice: >-
      Go back to the last good checkpoint. Read some training rows as the trainer sees them. If
      you intended this change, pass held-out data of your task with --reference-text, or accept the alert.

  - name: traded_style
    severity: notice
    role: trade_off
    when: (an_ability_fell AND now.skill_fall <= params.max_ability_fall AND domain_learned) IS TRUE
    message: >-
      The tune has given up its base's way of answering for its own task: {evidence.ability_fall},
      while {now.domain} loss is down to {now.domain_loss:.3f}.
    causes: A tune for one task comes to answer every question in that task's form.
    advice: Mix in ordinary conversations if the model must still hold them.

  - name: regressed
    severity: warning
    role: symptom
    when: prose_worse
    message: >-
      The model has become worse at ordinary text: prose loss is {now.bits_per_byte_prose:.3f} bits
      per byte, from a best of {best.bits_per_byte_prose:.3f}.
    causes: Overfitting, repeated data, too high a learning rate, or a change of data mix.
    advice: >-
      Compare with the last good checkpoint. If the change is meant, accept its incident, or set the
      param accept_step to the step where it began. A held-out loss in the trainer's log tells a
      fair trade from harm.

  - name: expected_forgetting
    severity: notice
    role: trade_off
    when: prose_worse AND within_allowance AND domain_holds
    message: >-
      Prose loss has risen to {now.bits_per_byte_prose:.3f} bits per byte, from
      {best.bits_per_byte_prose:.3f}, while {now.domain} loss is down to {now.domain_loss:.3f}.
    causes: A tune for one domain trades some general ability for it.
    advice: Mix in general text if the model must keep that ability.

  - name: traded_prose
    severity: notice
    role: trade_off
    # A conversion has its source's step, and may carry its source's log.
    when: >-
      prose_worse AND within_allowance AND (now.step = base.step) IS NOT TRUE
      AND NOT held_out_loss_rose AND held_out_loss_fell AND evaluation_is_current
    message: >-
      The tune has given up some prose for its own task: prose loss is {now.bits_per_byte_prose:.3f}
      bits per byte, from {best.bits_per_byte_prose:.3f}, while the trainer's held-out loss is at
      its best, {now.trainer_last_eval_loss:.3f}.
    causes: A tune for one task trades some general ability for it.
    advice: Mix in general text if the model must keep that ability.

  # For a log with no held-out loss, as RL's, or one that began after the SFT that paid the price.
  - name: traded_for_chat
    severity: notice
    role: trade_off
    when: >-
      learned_to_chat AND prose_worse AND within_allowance
      AND (NOT within(recent.bits_per_byte_prose, params.slip_ratio) OR held_out_loss_rose) IS NOT TRUE
    message: >-
      The model has given up some prose in learning to chat: prose loss is
      {now.bits_per_byte_prose:.3f} bits per byte, from {best.bits_per_byte_prose:.3f}.
    causes: A chat tune trades some general ability for taking turns.
    advice: If this run began from an SFT, pass that with --base, which is a closer test.

  - name: forgetting
    severity: warning
    role: trade_off
    when: >-
      prose_worse AND another_domain_holds IS TRUE
      AND within(best.bits_per_byte_prose, greatest(params.forgetting_limit, params.forgetting_allowance))
    message: >-
      The model is forgetting: prose loss has risen to {now.bits_per_byte_prose:.3f} bits per byte,
      from {best.bits_per_byte_prose:.3f}, while another domain's has not.
    causes: The training data is narrow, and the learning rate high or the run long.
    advice: >-
      Mix in general text or lower the learning rate. If the trade is meant, declare the domain
      and set the param forgetting_allowance.

  - name: domain_regressed
    severity: warning
    role: symptom
    when: >-
      worse(best.domain_loss, params.regression_ratio)
      OR (now.finished AND was_trained AND worse(base.domain_loss, params.domain_slack)) IS TRUE
    message: >-
      The model has become worse at {now.domain}: its loss is {now.domain_loss:.3f} bits per byte,
      from a best of {best.domain_loss:.3f}.
    causes: Overfitting, or training data that is spoilt or unlike the reference text.
    advice: >-
      Keep the best checkpoint. If that is the base, more training will not help: read some training
      rows as the trainer sees them, and compare them with the held-out ones.

  - name: under_adapted
    severity: warning
    role: symptom
    when: now.finished AND NOT domain_learned AND only_converted IS NOT TRUE
    message: >-
      The tune learned too little: {now.domain} loss ended at {now.domain_loss:.3f} bits per byte against
      the base's {base.domain_loss:.3f}, short of the {params.adaptation_target:.0%} gain that is the target.
    causes: Too low a learning rate, too few steps, frozen layers, or data from another domain.
    advice: >-
      Check which parameters train and on what, and train longer or faster. If a small gain is
      enough, lower the param adaptation_target.

  - name: still_learning
    severity: warning
    role: symptom
    when: tune_has_ended AND task_is_in_view AND still_falling
    message: "The tune stopped too soon. It has gained {now.tune_gain:.2%}, and {evidence.headroom}."
    causes: Too low a learning rate, or too few steps.
    advice: >-
      Go on from this checkpoint, for longer or at a higher rate. If the tune is good enough, raise the param headroom_share.

  - name: overshot
    severity: warning
    role: symptom
    # Sound DPO and RL raise the loss of the built-in text, which is not what they optimise.
    when: >-
      tune_has_ended AND task_is_in_view AND now.overshoot > params.max_overshoot AND went_too_far
      AND (now.domain IS NULL AND (held_out_loss_is_best OR preference_tune OR rl_tune)) IS NOT TRUE
    message: "The tune has gone too far: {evidence.overshoot}."
    causes: It was overtrained, its adapter's scale is too large, or the adapter was merged twice.
    advice: Take an earlier checkpoint, scale the update down, or merge it again from the base.

  - name: smaller_update
    severity: notice
    role: trade_off
    when: (now.prose_regained > params.adaptation_target) IS TRUE
    message: "A smaller update would forget less: {evidence.prose_regained}."
    advice: Scale the adapter down, or average the tune with its base.

  # A sound preference tune may move no further and change no more, but its log shows a gain.
  # And where more of the same update would do harm, the tune has not stopped too soon.
  - name: barely_tuned
    severity: warning
    role: symptom
    when: >-
      now.finished AND now.domain IS NULL AND now.body_moved_from_base < params.least_movement
      AND now.loss_change_from_base < least_loss_change
      AND coalesce(now.trainer_gain < params.adaptation_target, true) AND was_trained
      AND (now.headroom < -least_loss_change / 2) IS NOT TRUE
    message: >-
      The tune learned too little: it ended {now.body_moved_from_base:.2%} from its base, no loss
      changed by more than {now.loss_change_from_base:.2%}, and no log of its trainer's shows a
      gain of {params.adaptation_target:.0%}.
    causes: Too low a learning rate, too few steps, frozen layers, or labels that are all masked.
    advice: >-
      Train longer or faster. To measure what it gained on its task, pass --domain and
      --reference-text with held-out text. If a small gain is enough, lower the param adaptation_target.

  - name: weights_diverged
    severity: critical
    role: symptom
    when: norm_jumped
    message: "The weights have blown up: their norm has jumped to {now.body_norm:.4g}."
    causes: Training diverged, from too high a learning rate or unclipped gradients.
    advice: Resume from the last good checkpoint at a lower learning rate.

  - name: layer_unstable
    severity: warning
    role: symptom
    when: now.layer_departure > params.max_layer_departure AND NOT behaves_as_base
    message: "Training is becoming unstable: {evidence.layer_departure}."
    causes: >-
      Too high a learning rate. Attention logits also grow without QK-norm or weight decay, and a router
      collapses when its balancing loss is too weak.
    advice: >-
      The loss may not show it yet. Resume from the last good checkpoint at a lower learning rate, or with
      QK-norm, clipping or a stronger balancing loss.

  - name: head_growing
    severity: warning
    role: symptom
    when: now.head_growth > params.max_head_growth AND NOT behaves_as_base
    message: "The output head is growing fast: the norm of its rows is {evidence.head_growth}."
    causes: The head has too high a learning rate, or no weight decay or z-loss holds it.
    advice: The loss may not show it yet. Resume from the last good checkpoint, with a z-loss or a lower rate.

  - name: script_drifting
    severity: warning
    when: now.script_drift > greatest(params.max_script_drift, params.script_drift_ratio * now.usual_drift)
    message: "The model may be forgetting a language or a domain: {evidence.script_drift}."
    causes: The training data has none of it, so its tokens are only ever pushed down.
    advice: Mix some in, or freeze the output head.

  - name: weights_shrinking
    severity: warning
    role: symptom
    when: >-
      (now.body_norm < params.shrink_ratio * coalesce(previous.body_norm, base.body_norm)
        OR now.body_norm < params.shrink_from_peak_ratio * peak.body_norm)
      AND prose_improved IS NOT TRUE AND resized IS NOT TRUE AND NOT behaves_as_base
    message: >-
      The weights are shrinking: their norm is {now.body_norm:.4g}, from a peak of {peak.body_norm:.4g}.
    causes: Weight decay is too strong for the learning rate, or gradients have stopped arriving.
    advice: Check the weight decay, and that the loss still falls.

  - name: update_spike
    severity: warning
    role: symptom
    when: >-
      now.body_moved_per_step > params.update_spike_ratio * recent.body_moved_per_step
      AND now.body_moved_per_step > params.update_spike_ratio * previous.body_moved_per_step
      AND now.body_moved > 0.05 AND now.bits_per_byte_prose IS NULL
    message: >-
      The weights have jumped: they moved {now.body_moved:.1%} since {evidence.body_moved}, which is
      {now.body_moved_per_step:.3g} a step, against {recent.body_moved_per_step:.3g} lately.
    causes: A loss spike, or a learning rate that was raised or restarted.
    advice: Screen it at depth probe, and look at the training loss around this step.

  # Both token rules need two tokens more than the base has: one new padding token rightly never
  # trains, and nor do the base's own reserved tokens.
  - name: new_tokens_alike
    severity: notice  # Rows that had trained for only a few steps at a low rate were still alike.
    when: >-
      now.untrained_added_tokens > 1
      AND now.untrained_added_tokens > base.untrained_added_tokens + 1
    message: >-
      Added tokens still have the rows that a resize gave them:
      {evidence.untrained_added_tokens}.
    causes: The embeddings are frozen, the tokens never occur in the data, or training has just begun.
    advice: Train the embeddings and the head, on data tokenized with the new tokenizer.

  - name: added_tokens_untrained
    severity: warning
    when: >-
      (now.added_input_rows_turned <= params.added_rows_ratio * now.input_rows_turned
          OR (now.added_rows_spread_turned < params.added_spread_ratio * now.added_input_rows_turned) IS TRUE)
        AND now.scored_rows > base.scored_rows + 1
      OR now.new_rows_apart IS NOT NULL AND now.new_rows_apart < least(params.twin_rows_apart,
        0.1 * coalesce(nullif(now.input_rows_moved_from_base, 0), now.body_moved_from_base, 0))
    message: >-
      The added tokens have not trained: while other weights moved, their rows stood still, drifted
      as one or stayed copies of one another. The tokens are {evidence.new_rows_apart}.
    causes: The embeddings are frozen, as under plain LoRA, or the tokens never occur in the data.
    advice: Train the embeddings and the head, on data tokenized with the new tokenizer.

  - name: duplicate
    severity: warning
    when: now.duplicate > 0
    message: The weights are identical to those of {evidence.duplicate}.
    causes: One step was copied or uploaded over another, or training has stopped updating.
    advice: Restore the right files, or check the learning rate and for skipped optimizer steps.

  - name: mixed
    severity: warning
    when: now.mixed_tensors > 0
    message: "Part of the weights belongs to another step: {evidence.mixed_tensors}."
    causes: A save or an upload was cut short over older files, or these tensors were just frozen.
    advice: Save or upload the whole checkpoint again, into an empty folder.

  - name: nonfinite_outputs
    severity: critical
    role: symptom
    when: now.nonfinite_outputs > 0
    message: "The model gives NaN or infinity: {now.nonfinite_outputs} sequences had such outputs."
    causes: Activations overflow, even in float32, after training diverged.
    advice: Resume from the last good checkpoint.

  - name: probe_failed
    severity: warning
    when: now.probe_failed > 0
    message: "The forward pass failed, so loss and dispersion went unchecked: {evidence.probe_failed}"
    causes: The model does not load, or the probe ran out of memory or time.
    advice: Give the probe more memory or another device, or screen at depth weights.

  - name: not_probed
    severity: warning
    role: symptom
    when: now.probe_skipped > 0
    message: "Nothing was probed, so it is not known whether the model works: {evidence.probe_skipped}."
    causes: Something that the forward pass needs is absent, or of a kind that it cannot run.
    advice: Supply what the message names, or screen at depth weights to go without.

  - name: gap_flat
    severity: notice
    when: now.domain IS NOT NULL AND now.domain_loss IS NULL AND gap_did_not_rise
    message: >-
      The {now.domain} dispersion gap ended at {now.domain_gap:.4f}, no higher than the base's
      {base.domain_gap:.4f}.
    causes: The run may be under-adapted, though well-adapted runs often leave the gap flat too.
    advice: Screen it at depth probe, which measures the domain's loss.

  - name: epsilon_moved
    severity: notice
    when: now.bits_per_byte_prose IS NULL AND epsilon_changed
    message: The output matrix's ε has moved sharply, to {now.output_epsilon:.3f}.
    causes: Divergence or heavy weight decay, but also healthy early pretraining.
    advice: Screen it at depth probe.

  - name: capacity_dropped
    severity: notice
    when: now.bits_per_byte_prose IS NULL AND capacity_fell
    message: The input matrix's capacity has dropped to 10^{now.input_capacity_log10:.1f} directions.
    causes: Capacity is exponential in ε, so a small change in the embeddings moves it far.
    advice: Screen it at depth probe.
