# promptopt train learner=ppo
# PPO, with a value head and an adaptive KL penalty to the starting policy.
name: ppo
lr: 2.5e-5
kl_target: 1.5
