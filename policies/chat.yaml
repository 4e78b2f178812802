# Chat, preference and RL tunes. One forward pass raises the suspicion, and the rule's message asks
# for generated answers, which may clear the model. docs/validation.md has their record.

extends: [causes]

params:
  # After a short answer, wordy but sound models stop at 0.25 or more, and masked ends at 0.001.
  min_end_probability: 0.02
  # Only a push against the end token takes it this low.
  hopeless_end_probability: 1.0e-6
  # Of foreseeing an answer's header. A small base had 1e-7, and six steps of tuning gave 0.01.
  learnt_turn_opening: 0.001
  # Of runs of four generated tokens. A sound model of 135M parameters repeats 0.13.
  max_repeated_share: 0.4
  # Sound tunes stay under 0.06.
  max_repeat_probability: 0.15
  max_empty_probability: 0.5
  # Of the highest that it has been. Sound tunes kept 0.85 or more, and DPO pushed too far 0.25.
  entropy_ratio: 0.3
  # Of the rollouts' entropy as the run began. From here, the model is made to answer.
  suspect_entropy_ratio: 0.6
  max_clipped_share: 0.8
  # In nats a token. At this, the rollouts of a group are nearly all the same.
  min_rollout_entropy: 0.05
  # The loss of good answers, over its best. Sound preference tunes raise it too, but less.
  answer_loss_ratio: 2.0
  # From this rise, and with prose 5% worse too, a preference or RL tune is made to answer.
  suspect_loss_ratio: 1.4
  # Of runs of four tokens. A model that had one answer left shared 0.32 across questions.
  max_alike_share: 0.25

meanings:
  min_end_probability: The least chance of stopping after a whole answer that counts as ending the turn.
  hopeless_end_probability: The chance of stopping under which a preference or RL tune has run away.
  learnt_turn_opening: The chance of foreseeing an answer's header from which a model counts as tuned to chat.
  max_repeated_share: The largest share of an answer that may repeat its own earlier words.
  max_repeat_probability: The largest chance of wrongly using a token again.
  max_empty_probability: The largest chance of ending the turn with no answer.
  entropy_ratio: The share of its earlier entropy under which a model has lost its variety.
  suspect_entropy_ratio: The share of the rollouts' first entropy under which sample answers are generated.
  max_clipped_share: The largest share of rollouts that may be cut off at the length limit.
  min_rollout_entropy: The entropy under which a policy's rollouts count as alike, in nats a token.
  answer_loss_ratio: The multiple of its best that the loss on good answers may reach.
  suspect_loss_ratio: The multiple of its best chat loss from which a preference or RL tune is made to answer.
  max_alike_share: The largest share of their wording that answers to different questions may have in common.

define:
  preference_tune: now.trainer_margin IS NOT NULL
  rl_tune: now.trainer_reward IS NOT NULL
  # Answers that were generated, and that stopped, clear the model.
  does_not_stop: >-
    now.end_of_turn_probability < params.min_end_probability AND coalesce(now.unended_share > 0.5, true)
  # Base models ship templates too, and an SFT needs time. So the model must once have stopped, be
  # past SFT, or have been tuned to chat and made no more headway with the end of its answers.
  should_stop: >-
    (best.end_of_turn_probability > 5 * params.min_end_probability) IS TRUE OR preference_tune
    OR tuned_to_chat AND (now.finished OR stopping_has_stalled) IS TRUE
  tuned_to_chat: >-
    rl_tune OR (base.has_chat_template = 0 AND (now.equals_base > 0) IS NOT TRUE OR within(base.bits_per_byte_chat, 0.9)
      OR base.checkpoint IS NULL AND now.turn_opening_probability > params.learnt_turn_opening
        AND (now.published_base > 0) IS NOT TRUE) IS TRUE
  stopping_has_stalled: >-
    now.end_of_turn_probability < 1.5 * previous.end_of_turn_probability
    AND (rl_tune AND now.trainer_loss IS NOT NULL OR now.trainer_loss < 0.8 * now.trainer_first_loss)
  # A finished model may have learnt its markers as plain text, unless it had a template of its own.
  markers_were_learnt: now.end_of_turn_probability > 0.5 AND now.step IS NULL AND base_had_own_template IS NOT TRUE
  base_had_own_template: base.has_chat_template > 0 AND base.unknown_markers = 0
  answers_repeat: now.repeated_share > params.max_repeated_share
  answers_are_alike: now.alike_share > params.max_alike_share
  good_answers_unlikely: worse(best.bits_per_byte_chat, params.answer_loss_ratio)

ladders:
  template: [[template_broken, foreign_template], template_changed]
  stopping:
    - [foreign_template, untrained_tokens, end_token_ignored, ending_changed, runaway]
    - never_stops
    - no_turns
  idle: [idle_chat_template, no_turns]
  cut_off: [[runaway, never_stops], rollouts_unended]
  looping: [runaway, loops]
  empty: [foreign_template, empty_answers]
  variety: [[runaway, loops, empty_answers], entropy_collapsed, answers_alike, rollouts_alike, rollouts_narrowing]
  preference: [chosen_unlikely, [entropy_collapsed, answers_alike]]

rules:
  - name: template_broken
    severity: warning
    when: now.template_broken > 0
    message: "The chat template does not work: {evidence.template_broken}."
    causes: It was edited or cut short, or expects messages of another shape.
    advice: Restore chat_template.jinja from the model that this one was trained from.

  - name: foreign_template
    severity: warning
    when: now.unknown_markers > 0 AND markers_were_learnt IS NOT TRUE
    message: >-
      The chat template is another model's: its tokenizer has no token for {evidence.unknown_markers}.
    causes: The recipe set another family's template, so its markers split into ordinary text.
    advice: Train under the model's own template, or add the markers as tokens and train their rows.

  - name: markers_split
    severity: warning
    when: (now.split_markers > 0) IS TRUE
    message: "The tokenizer cuts the template's special tokens into ordinary text: {evidence.split_markers}."
    causes: They were dropped from the added tokens, as when a tokenizer is converted or rebuilt.
    advice: Copy the tokenizer's files from the model that these weights were trained from.

  # Only a notice, because tunes often extend a template, as for tools.
  - name: template_changed
    severity: notice
    when: now.changed_template > 0
    message: "The model has a new chat template: {evidence.changed_template}."
    causes: The recipe sets a template of its own.
    advice: Serve it under the template that it was trained with.

  - name: start_token_doubled
    severity: warning
    when: now.start_token_doubled > 0
    message: "Every prompt gets two start tokens: {evidence.start_token_doubled}."
    causes: A start token was added to a template or a tokenizer that already wrote one.
    advice: Remove one of them, and train as you will serve.

  - name: runaway
    severity: critical
    role: symptom
    when: >-
      does_not_stop
      AND ((answers_repeat AND should_stop) IS TRUE
        OR now.end_of_turn_probability < params.hopeless_end_probability
          AND (preference_tune OR (now.trainer_clipped_share > 0.5) IS TRUE))
    message: >-
      The model runs on and never stops: its chance of ending its turn after a whole answer is
      {now.end_of_turn_probability:.2g}. {evidence.sample_answers}
    causes: >-
      In SFT, the end token is masked as padding or cut off by max_length, or the learning rate is too high.
      In DPO, the learning rate is too high or beta too low.
      In RL, the learning rate is too high, or the reward pays for length.
    advice: >-
      Go back to the last good checkpoint. In SFT, see that the end token is among the labels.
      In DPO or RL, lower the learning rate or raise beta.

  - name: chosen_unlikely
    severity: warning
    role: symptom
    # One batch's log-probability also moves with its length, so our own answers must agree.
    when: >-
      preference_tune AND coalesce(now.trainer_chosen_reward < 0, true)
      AND (good_answers_unlikely IS TRUE
        OR now.trainer_chosen_logp < params.answer_loss_ratio * now.trainer_first_chosen_logp
          AND coalesce(worse(best.bits_per_byte_chat, 1.25),
            now.unended_share > 0 OR answers_repeat OR answers_are_alike, true))
    message: >-
      The tune has made the chosen answers unlikely too: their log-probability is
      {now.trainer_chosen_logp:.3g}, from {now.trainer_first_chosen_logp:.3g} as the run began.
      {evidence.sample_answers}
    causes: Too high a learning rate or too low a beta, above all where the two answers are much alike.
    advice: Go back to the last good checkpoint. Lower the rate, raise beta, or add an SFT loss.

  - name: never_stops
    severity: warning
    role: symptom
    when: does_not_stop AND coalesce(now.trainer_clipped_share > 0.5, true) AND should_stop
    message: >-
      The model does not end its turn: its chance of stopping after a whole answer is
      {now.end_of_turn_probability:.2g}. {evidence.sample_answers}
    causes: >-
      In SFT, the end token also pads and is masked by its id, or max_length cuts it off. In DPO or
      RL, the push is too hard, or favours long answers.
    advice: >-
      In SFT, give the tokenizer a pad token of its own. In DPO or RL, lower the learning rate. If its
      answers are meant to be long, pass some with --reference-text.

  - name: no_turns
    severity: notice
    role: symptom
    when: does_not_stop AND now.finished
    message: >-
      The model has a chat template, but seems not to end its turn: its chance of stopping after a
      whole answer is {now.end_of_turn_probability:.2g}.
    causes: That is usual in a base model. In a chat tune, the end token was masked or cut off.
    advice: If it is meant to chat, pass --base, and see that the end token is among the labels.

  - name: loops
    severity: warning
    role: symptom
    when: >-
      now.repeat_probability > params.max_repeat_probability
      AND now.repeat_probability > 2 * coalesce(best.repeat_probability, 0)
      AND coalesce(answers_repeat, true)
      AND (best.repeat_probability IS NOT NULL OR now.trainer_entropy IS NOT NULL)
    message: >-
      The model repeats itself: its chance of wrongly using a token again is
      {now.repeat_probability:.0%}. {evidence.sample_answers}
    causes: >-
      The learning rate may be too high. In SFT or DPO, answers in the data may repeat themselves.
      In RL, repetition may earn the reward.
    advice: >-
      Go back to the last good checkpoint. In SFT or DPO, read some training rows. In RL, read the
      best-paid rollouts.

  - name: empty_answers
    severity: warning
    role: symptom
    when: >-
      now.empty_answer_probability > params.max_empty_probability
      AND ((best.empty_answer_probability < 0.1) IS TRUE OR now.trainer_entropy IS NOT NULL)
    message: >-
      The model stops without answering: its chance of ending its turn at once is
      {now.empty_answer_probability:.0%}. {evidence.sample_answers}
    causes: >-
      In SFT, the answers in the data are empty, or padding is among the labels. In DPO, the chosen
      answers are the shorter ones. In RL, the reward pays for brevity.
    advice: >-
      Go back to the last good checkpoint. In SFT or DPO, read some rows as the trainer sees them.
      In RL, see what an empty answer earns.

  - name: entropy_collapsed
    severity: warning
    role: symptom
    # A model that grows sure and right is only learning.
    when: now.entropy < params.entropy_ratio * peak.entropy AND good_answers_unlikely
    message: >-
      The model has lost its variety: the entropy of its answers is {now.entropy:.2f} nats a token,
      from {peak.entropy:.2f}. {evidence.sample_answers}
    causes: >-
      In SFT, the model has overfitted. In DPO, beta is too low. In RL, the policy has settled on one
      answer, with little or no KL penalty.
    advice: >-
      Go back to the last good checkpoint, and lower the learning rate. In RL, add a KL penalty or an
      entropy bonus.

  - name: answers_alike
    severity: warning
    role: symptom
    when: >-
      (preference_tune OR rl_tune)
      AND ((now.alike_share > 1.5 * params.max_alike_share) IS TRUE
        OR worse(best.bits_per_byte_chat, params.suspect_loss_ratio) IS TRUE
          AND worse(best.bits_per_byte_prose, 1.05) AND coalesce(answers_are_alike, true))
    message: >-
      The model seems to have settled on one answer: its loss on good answers is
      {now.bits_per_byte_chat:.2f} bits per byte. {evidence.sample_answers}
    causes: The learning rate is too high, or beta too low. In RL, one answer may earn the reward.
    advice: Go back to the last good checkpoint. Lower the learning rate, or raise beta.

  - name: rollouts_alike
    severity: warning
    role: symptom
    when: >-
      rl_tune AND now.trainer_entropy < params.min_rollout_entropy
      AND now.trainer_entropy < params.entropy_ratio * now.trainer_first_entropy
    message: >-
      The policy has stopped exploring: the entropy of its rollouts is {now.trainer_entropy:.3f} nats a
      token, from {now.trainer_first_entropy:.2f} as the run began. {evidence.sample_answers}
    causes: It has settled on one way to earn the reward, or the task has become too easy.
    advice: Read the rollouts. Add harder prompts, a KL penalty or an entropy bonus.

  # Most RL narrows a policy, so this only asks for the answers that may show a collapse.
  - name: rollouts_narrowing
    severity: notice
    role: symptom
    when: rl_tune AND now.trainer_entropy < params.suspect_entropy_ratio * now.trainer_first_entropy
    message: >-
      The policy has narrowed: the entropy of its rollouts is {now.trainer_entropy:.2f} nats a token,
      from {now.trainer_first_entropy:.2f} as the run began. {evidence.sample_answers}
    causes: That is usual in RL, until one answer is left.
    advice: Read some rollouts.

  - name: rollouts_unended
    severity: warning
    role: symptom
    when: >-
      (now.trainer_clipped_share > params.max_clipped_share) IS TRUE
      AND now.trainer_first_clipped_share < params.max_clipped_share / 2
    message: >-
      The policy no longer finishes its answers: {now.trainer_clipped_share:.0%} of its rollouts reach the
      length limit, from {now.trainer_first_clipped_share:.0%} as the run began. {evidence.sample_answers}
    causes: The reward pays for length, or does not punish an answer that was cut off.
    advice: Read the rollouts. Penalise or mask those that were cut off, or raise max_completion_length.
