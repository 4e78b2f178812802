cases:
  - name: shuffled layers
    run: [{context_gain: -9.5, overconfidence: 31}]
    fires: [not_a_language_model]
    quiet: [overconfident]
  - {name: ten times the learning rate, run: [{context_gain: 0.6, overconfidence: 7.9, prior_gain: 1}], fires: [overconfident]}
  - name: a small model of another language
    run: [{context_gain: -0.8, overconfidence: 4.3, prior_gain: -1}]
    quiet: [not_a_language_model, overconfident]
  - name: a wide random initialisation
    run: [{context_gain: -3, overconfidence: 19, untrained: 1}]
    quiet: [not_a_language_model, overconfident]
  - name: experts out of order, in a model that was trained for long
    run: [{context_gain: 0.4, overconfidence: 0.9, word_likeness: 0.7}]
    fires: [not_a_language_model]
  - name: early pretraining
    run: [{context_gain: 0.4, overconfidence: 0.1, word_likeness: 0.1, unkept_promises: 1}]
    quiet: [not_a_language_model, promise_unkept]
  - name: a chat model that refuses everything
    run: [{unkept_promises: 1, word_likeness: 0.7, end_of_turn_probability: 0.9}]
    fires: [promise_unkept]
  - name: pretraining on short texts, before its context is extended
    run: [{unkept_promises: 1, word_likeness: 0.7}]
    quiet: [promise_unkept]
  - {name: a collapse with no history, run: [{step: 340, hidden_dispersion: 0.001, context_gain: 0.04}], fires: [states_alike]}
  - {name: the first steps of pretraining, run: [{step: 40, hidden_dispersion: 0.003, context_gain: 0}], quiet: [states_alike]}
  - {name: pythia-70m, run: [{step: 143000, hidden_dispersion: 0.009, context_gain: 2.9}], quiet: [states_alike]}
  - name: a weak model whose log shows that it has been better
    run: [{step: 80, context_gain: 0.5, prior_gain: 1, trainer_rise: 0.25}]
    fires: [outputs_collapsed]
  - name: a weak model that is at its best
    run: [{step: 900, context_gain: 0.2, prior_gain: 1, trainer_rise: 0}]
    quiet: [outputs_collapsed]
  - name: with no log, it is too old to be so weak and so unsure
    run: [{step: 900, context_gain: 0.2, overconfidence: -0.7, prior_gain: 1}]
    fires: [outputs_collapsed]
  - name: all tokens take the same experts
    run: [{context_gain: 2, expert_variety: 1.05}]
    fires: [router_collapsed]
  - name: so they do as pretraining begins
    run: [{step: 25, context_gain: 0.02, expert_variety: 1.05}]
    quiet: [router_collapsed]
