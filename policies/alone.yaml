# What a model shows by itself, with no base and no earlier step to compare it with.

extends: [integrity]

params:
  # In nats. Public models gain 2 or more, and models that have learnt nothing yet about 0.
  min_context_gain: -0.2
  # A model whose input rows show long training on English is held to this gain instead.
  mature_context_gain: 1.2
  # Public models have 0.59 or more.
  mature_word_likeness: 0.4
  # In nats. Public models stay under 0.4, and a healthy full fine-tune reached 1.6.
  max_overconfidence: 3.0
  # A small model that never met English looks just like a broken one, at 4 nats. So a model is
  # judged only if it expects the text's tokens, is too large to have missed them, or is far off.
  worldly_parameters: 30000000
  absurd_overconfidence: 10
  # Sound models' states may lie this close too, but then context still helps them.
  collapsed_dispersion: 0.03
  collapsed_context_gain: 0.15
  # Pretraining passes through just such a state, while it learns how common each token is.
  early_steps: 200
  # Past those steps, healthy pilot runs gained 0.42 or more.
  weak_context_gain: 0.3
  # However weak a young model is, its loss stays this near its entropy.
  young_overconfidence: 0.4
  collapsed_loss_rise: 0.08
  # 1 means that all tokens take the same experts. Healthy pilot runs kept 1.7 once they used context.
  min_expert_variety: 1.25

meanings:
  min_context_gain: The least that context must help any model to predict text, in nats a token.
  mature_context_gain: The least that context must help a long-trained model, in nats a token.
  mature_word_likeness: The `word_likeness` from which a model counts as long trained.
  max_overconfidence: How far the loss may exceed the entropy of the model's predictions, in nats.
  worldly_parameters: The number of parameters from which a model is expected to know English.
  absurd_overconfidence: The overconfidence from which even a small model is judged, in nats.
  collapsed_dispersion: The hidden dispersion under which a model's states count as all alike.
  collapsed_context_gain: The gain from context that clears a model whose states are alike, in nats.
  early_steps: How many steps of pretraining may pass before a model must use its context.
  weak_context_gain: The gain from context under which a model has hardly learnt to use it, in nats.
  young_overconfidence: How far a young model's loss may lie from its entropy, in nats.
  collapsed_loss_rise: The rise in the trainer's loss that marks a weak model as collapsed.
  min_expert_variety: The `expert_variety` under which a router has collapsed.

define:
  should_know_the_text: >-
    now.prior_gain > 0 OR now.parameters > params.worldly_parameters
    OR now.overconfidence > params.absurd_overconfidence
  is_mature: now.word_likeness > params.mature_word_likeness
  most_context_gain: now.context_gain + 2 * coalesce(now.context_gain_stderr, 0)
  not_working: >-
    most_context_gain < params.min_context_gain AND now.overconfidence > 1 AND should_know_the_text
    OR (most_context_gain < params.mature_context_gain AND is_mature) IS TRUE

ladders:
  # A random initialisation is not held to any text.
  alone: [untrained, states_alike, not_a_language_model, outputs_collapsed, [overconfident, promise_unkept]]

rules:
  - name: states_alike
    severity: critical
    role: symptom
    when: >-
      now.hidden_dispersion < params.collapsed_dispersion
      AND abs(now.context_gain) < params.collapsed_context_gain
      AND (now.step <= params.early_steps AND is_mature IS NOT TRUE) IS NOT TRUE
    message: >-
      The model has collapsed: it represents all words almost alike, and ignores its context. Hidden
      dispersion is {now.hidden_dispersion:.2g}. {evidence.quantized}
    causes: The learning rate or weight decay is too high, or the labels or an extra loss are wrong.
    advice: >-
      Resume from the last good checkpoint at a lower learning rate. If pretraining has barely
      begun, raise the param early_steps.

  - name: not_a_language_model
    severity: critical
    role: symptom
    when: not_working
    message: >-
      The model does not work: its gain from context is {now.context_gain:+.2f} nats a token on
      {evidence.context_gain}, its best domain, where a working model gains 2 or more. {evidence.quantized}
    causes: Scrambled weights, the wrong tokenizer or config, or training that diverged.
    advice: >-
      Compare it with its base, by screener diff. If it was made for text unlike English, maths and
      code, pass some with --reference-text.

  - name: outputs_collapsed
    severity: warning
    role: symptom
    # A young model is weak too, so its log must show that it has been better, if it has a log.
    when: >-
      now.context_gain < params.mature_context_gain AND now.step IS NOT NULL AND should_know_the_text
      AND coalesce(now.trainer_rise > params.collapsed_loss_rise,
        now.step > params.early_steps AND now.context_gain < params.weak_context_gain
          AND abs(now.overconfidence) > params.young_overconfidence)
    message: >-
      The model's predictions have collapsed: they hardly depend on the text. Its gain from context is
      {now.context_gain:+.2f} nats a token, where a working model gains 2 or more.
    causes: The learning rate or weight decay is too high, or the labels or an extra loss are wrong.
    advice: >-
      Resume from the last good checkpoint at a lower learning rate. If pretraining has barely
      begun, raise the param early_steps.

  - name: router_collapsed
    severity: warning
    role: symptom
    when: now.expert_variety < params.min_expert_variety AND now.context_gain > params.weak_context_gain
    message: "A router has collapsed: {evidence.expert_variety}."
    causes: The balancing loss is too weak, has the wrong sign or was dropped, or the router is frozen.
    advice: Resume from the last good checkpoint with a stronger balancing loss.

  - name: overconfident
    severity: warning
    role: symptom
    when: >-
      now.overconfidence - 2 * coalesce(now.overconfidence_stderr, 0) > params.max_overconfidence
      AND should_know_the_text
    message: >-
      The model is sure of itself and wrong: its loss is {now.overconfidence:.1f} nats a token above
      its own entropy on {evidence.overconfidence}, its best domain.
    causes: Too high a learning rate, heavy overfitting, or weights damaged in conversion.
    advice: >-
      Compare it with its base, by screener diff. If it was made for text unlike English, maths and
      code, pass some with --reference-text.

  - name: promise_unkept
    severity: warning
    role: symptom
    # Pretraining comes to long texts and to pictures late, and tiny models never do.
    when: >-
      now.unkept_promises > 0 AND is_mature IS TRUE AND (now.parameters < params.worldly_parameters) IS NOT TRUE
      AND (now.step IS NULL OR base.checkpoint IS NOT NULL OR now.end_of_turn_probability > 0.5) IS TRUE
    message: "The model lacks what its own files promise: {evidence.unkept_promises}."
    causes: "{evidence.ability_suspects}"
    advice: Compare it with its base, by screener diff. If its config promises too much, correct that.
