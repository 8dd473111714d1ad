# promptopt train learner=random
# The control: samples from the proposed vocabulary, and never updates.
name: random
