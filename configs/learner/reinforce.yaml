# promptopt train learner=reinforce
# REINFORCE, with a baseline and an entropy bonus.
name: reinforce
entropy_bonus: 0.18
