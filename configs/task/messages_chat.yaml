# @package _global_
# promptopt train task=messages_chat
# The bundled messages again, for a small chat model and a prompt that was written by hand.
defaults:
  - override /task_lm: smollm2-instruct
task:
  name: messages_chat
  max_new_tokens: 12
  messages:
    - role: system
      content: Say whether the message is an apology, a promise, a request or a warning. Answer with that word only.
    - role: user
      content: "Message: {text}"
data:
  train: ${promptopt_data:messages/train.csv}
  test: ${promptopt_data:messages/test.csv}
  unlabelled: ${promptopt_data:messages/unlabelled.csv}
