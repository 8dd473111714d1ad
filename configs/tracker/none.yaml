# promptopt train tracker=none
# The run folder's metrics.jsonl alone.
name: none
