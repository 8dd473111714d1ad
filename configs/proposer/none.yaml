# promptopt train proposer=none
# The policy alone writes the candidates.
kind: none
