# promptopt train learner=sql
# Soft Q-learning, with a target adaptor and replay. It is the default wherever fitted_q is not.
name: sql
reward_scale: 4.0
final_reward_scale: 10.0
max_boost: 2.0
replay: 5
updates: 3
