# promptopt train task_lm=smollm2-instruct proposer=endpoint proposer.url=URL proposer.name=MODEL
# A model behind an API drafts instructions too. Needs the `endpoint` extra.
kind: endpoint
