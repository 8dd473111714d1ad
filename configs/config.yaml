# promptopt train KEY=VALUE ...
# The comments below make `train --help` and, through scripts/settings_page.py, docs/reference/settings.md.
# A comment after a key says where it is listed: among the main settings, or under a preset.
defaults:
  - _self_
  - task_lm: distilroberta
  - learner: sql
  - tracker: none
  - workers: none
  - proposer: none
  - task: sample
  - experiment: null

data:
  # A folder with files named `train`, `dev` and `test`, or one from `save_to_disk`.
  dir: null
  # The labelled rows: a file, or a list of files. A later file's label for a text replaces an earlier one's.
  train: null  # main
  # The rows that choose between prompts. Unset, they are drawn from train.
  dev: null  # main
  # The rows that give the reported score. Without this or `data.dev`, they are drawn from train.
  test: null  # main
  # A file of texts without labels, in any form that `predict` reads.
  unlabelled: null  # main
  # The folder of a run that labels those texts. It also gives the rows that the settings do not name.
  teacher: null  # main
  # A data set on the Hugging Face hub, as `ID` or `ID:CONFIG`, or a folder in its layout.
  hub: null  # main
  # The folder that holds the paper's data, for presets such as `task=sst2`.
  root: null
  # Which of the paper's splits is read there. Unset, it is `16-100`.
  split: null
  # The column of the texts: its name, its number or a path into JSON.
  text: null  # main
  # The column of the labels, given in the same way.
  label: null  # main
  # The column of the wanted outputs.
  reference: null
  # Whether the first row names the columns, where that is not obvious.
  header: null
  # The files' encoding, where the guess is wrong.
  encoding: null
  # What parts the cells, if it is no comma, tab, semicolon or bar.
  separator: null
  # The mark around a cell that holds a separator.
  quote: double
  # Further labels that mean that a row has none, such as `-1` or `[-1,skip]`. `[]` makes every label a class.
  no_label: null
  # The rows of each class in train, and in dev.
  shots: null
  # The seed of any split or sample.
  seed: 0
  # A cap on the test rows of a run's final evaluation.
  max_test: 2500

task:
  # The preset's name.
  name: classify
  # The task LM's input, with the slots `{text}`, `{prompt}` and `{mask}`. Any other slot takes the column of that name.
  # In classification it is `{text} {prompt} {mask} .` unless it is set. Only a masked model can have a slot after
  # `{mask}`.
  template: null  # main
  # A preset's template for masked models, used when `task.template` is unset.
  masked_template: null
  # A hand-written prompt to compare with.
  manual: null  # main
  # The labels in order, spelt as in the data. Unset, they are those of the data.
  labels: null  # main
  # The label words, as a list or a map. Each label has a word, a phrase or a list of synonyms. `names` takes the
  # labels' names, and `auto` finds words from the data. Unset, the run chooses between those two.
  words: null  # main
  # Whether a space is put before each label word.
  word_space: true
  # Whether each label word's score gets an offset. With `auto`, it does if that helps on dev.
  calibrate: false
  # `fitted` reads the answer with a head, and `words` with label words. With `auto`, a local model gets a head.
  verbalizer: words  # main
  # The head's sentence embedder: a hub id or a folder, `auto` for all-mpnet-base-v2, or null for none.
  embedder: auto
  # The models that may join the head, beside the task LM and the embedder. `auto` follows `task.effort`, and `[]` tries
  # none.
  readers: auto
  # How much time a head may trade for accuracy: `fast`, `balanced` or `accurate`.
  effort: balanced  # main
  # What a reader that follows instructions is asked. Unset, it is made from the labels' names.
  question: null
  # How common each label is in use, as a list or a map. `auto` estimates that from the unlabelled rows, and `labelled`
  # keeps the shares of the labelled ones.
  shares: auto  # main
  # A JSON file of your application's chat messages, with `{text}` where the text goes.
  messages: null
  # A sentence or two about the task, for a system prompt or the policy that writes instructions.
  description: null
  # A map from some or all of the labels to a sentence about each, for a head or an instruction.
  descriptions: null  # main
  # A preset's folder under `data.root`.
  folder: null
  # A preset's hub id, columns and label values.
  hub: null
  # The kind of task, which the preset sets.
  kind: classify
  # The outputs that are sampled for each prompt and input.
  samples: 1
  # In style transfer, the groups of samples whose best rewards are averaged.
  groups: 1  # task=style
  # With 1, decoding is greedy. With more, each token is sampled from that many likeliest ones.
  top_k: 1
  # The text at which an output ends. Unset, it is the template's text after `{mask}`, the quote that the template
  # leaves open, or a line break.
  stop: null
  # The longest output. Unset, it is a little more than the longest training reference, or else `max(1.5 n, n + 10)` for
  # an input of n tokens.
  max_new_tokens: null
  # Whether outputs are put in lower case.
  lowercase: false
  # The style to write in.
  target: null  # task=style
  # The style of the inputs. Unset, it is every other one.
  source: null  # task=style
  # The classifier that judges style. Unset, one is fitted.
  judge: null  # task=style
  # That classifier's name for the target style.
  judge_label: null  # task=style
  # The encoder that measures how much of the input's content an output keeps.
  content_model: distilbert/distilroberta-base  # task=style
  # A classifier that judges fluency. Unset, perplexity stands in.
  fluency_model: null  # task=style
  # Its class for fluent text. Unset, that is 1, as in CoLA.
  fluency_label: null  # task=style
  # The model that measures perplexity.
  perplexity_model: distilbert/distilgpt2  # task=style
  # The reward of `task=generate`. A head lifts rare classes for `accuracy` or `macro_f1`, and otherwise for their sum.
  metric: token_f1
  # Your own reward, as `file.py:function`.
  reward: null

task_lm:
  # A hub id or a folder with safetensors weights, or a model's name on a server.
  # name: (from the preset)  # main
  # A commit, tag or branch on the hub.
  revision: null
  # The most tokens in an input. A longer one loses the end of its text.
  max_length: 512
  # The precision of the search. Reported scores are always in fp32.
  precision: auto
  # The tokens in a batch. Unset, it follows the device.
  batch_tokens: null
  # The memory for a causal model's prefixes.
  prefix_cache_mb: 512
  # Whether to use the chat template, or an endpoint's chat route.
  chat: auto
  # The address of an OpenAI-compatible server.
  url: null  # task_lm=endpoint
  # The length of the list that it is asked for, or 0 to read its text.
  logprobs: auto  # task_lm=endpoint
  # The requests that are sent at a time.
  concurrency: 8  # task_lm=endpoint
  # The seconds that one may take.
  timeout: 60  # task_lm=endpoint
  # How often a failed one is sent again.
  retries: 6  # task_lm=endpoint
  # Fields that are added to each, as in `task_lm.extra.reasoning_effort=low`.
  extra: {}  # task_lm=endpoint

policy_lm:
  # The frozen causal model that writes prompts. Prompts of words need a byte-level tokenizer, such as GPT-2's.
  name: distilbert/distilgpt2
  # A commit, tag or branch on the hub.
  revision: null
  # The width of the adaptor's hidden layer.
  hidden: 256
  # With `zero`, the policy starts as the prior.
  init: zero
  # If it is set, each token is sampled from that many likeliest ones.
  top_k: null
  # Text that the policy reads before it writes, which steers `prompt.fluent`.
  context: null
  # A number that is added to every Q-value.
  logit_bias: 0.0
  # What is trained.
  adaptor: mlp
  # Whether LoRA trades time for memory.
  gradient_checkpointing: false

proposer:
  # Set it with `proposer=`. An endpoint drafts instructions beside the policy.
  # kind: (from the preset)  # proposer=endpoint
  # The address of its server.
  url: null  # proposer=endpoint
  # Its model's name there.
  name: null  # proposer=endpoint
  # Fields that are added to each request.
  extra: {}  # proposer=endpoint

prompt:
  # `words` learns a few words, `instruction` readable sentences, and `chat` a request for a chat model. `auto` follows
  # the task and the kind of model.
  style: auto  # main
  # The labelled rows that an instruction or a chat model's messages show as examples, up to 16.
  shots: 0
  # The tokens in a prompt, up to 64. For an instruction, it is the most that the policy writes.
  length: 4  # main
  # `words` allows whole, inoffensive English words, and `all` any token. `task_lm` allows a masked task LM's words, in
  # any language.
  tokens: words
  # Whether each token must be among the 20 that the policy LM finds likeliest. This replaces the proposal.
  fluent: false
  # Whether the spaces around a sampled prompt are removed.
  strip: true
  # In generation, `per_input` writes a prompt for each input.
  mode: single
  # A prompt to start from.
  init: null  # main
  # Words or phrases that the prompt must not contain.
  banned: null
  # Words or phrases that it must contain.
  required: null

learner:
  # Set it with `learner=`, which also takes your own as `file.py:Class`. The recipes `taught` and `head` default to
  # `fitted_q`, and the others to `sql`.
  # name: (from the preset)
  # Adam's learning rate. The presets `fitted_q` and `ppo` have rates of their own.
  lr: 1.5e-4
  # The rate falls to 0 with `linear` or `cosine`. With `plateau`, it halves whenever the reward has levelled off.
  schedule: constant
  # For `plateau`, the steps without a new best that count as levelling off.
  plateau_steps: 10
  # The limit on the gradient's norm.
  clip: 5.0
  # What `sql`, `reinforce` and `ppo` multiply the z-scores by, at the start of the budget.
  reward_scale: 1.0
  # The same at the last step.
  final_reward_scale: null
  # Without replay, a number that is added to the scaled reward.
  reward_shift: 0.0  # learner=sql
  # The entropy, in nats a token, below which the reward scale is lowered.
  min_entropy: 2.0
  # The largest factor by which it is raised above that entropy. Without replay, set it to 1.
  max_boost: 1.0
  # The rate at which the target adaptor follows the trained one.
  target_rate: 0.001  # learner=sql
  # The past steps in each update.
  replay: 0  # learner=sql
  # For `sql` and `fitted_q`, the updates in each step.
  updates: 1
  # The weight of the entropy.
  entropy_bonus: 0.0  # learner=reinforce
  # The passes over a step's prompts.
  epochs: 4  # learner=ppo
  # The prompts in each update.
  minibatch: 8  # learner=ppo
  # The range that the probability ratio is clipped to.
  clip_range: 0.2  # learner=ppo
  # The weight of the value loss.
  value_weight: 0.5  # learner=ppo
  # The decay of generalised advantage estimation.
  gae_lambda: 0.95  # learner=ppo
  # The weight of the KL penalty.
  kl_weight: 0.25  # learner=ppo
  # A KL in nats a token, towards which that weight adapts by up to a factor of ten.
  kl_target: null  # learner=ppo

search:
  # The prompts that a step samples.
  prompts: 24
  # The rows that they are scored on.
  examples: auto
  # Whether the proposal shortlists a vocabulary.
  propose: true
  # The words that it keeps for each position.
  words: auto
  # The share of the budget for successive halving. With 0, the greedy prompt is scored on dev at intervals instead.
  race: 0.2
  # The steps in such an interval.
  validate_every: 10
  # Whether the run also chooses where the prompt and the blank stand.
  layouts: false
  # In generation, `false` samples separate prompts for each of a step's rows.
  shared: true
  # The reward in classification.
  objective: brier
  # Whether learning starts on a reward that forgives a bias towards one class.
  lenient_start: true
  # Whether the steps are many and small, and a masked model's scores in them are estimated.
  estimate: false

budget:
  # The scores of a prompt on a row that the search may ask for. `auto` follows the recipe.
  queries: auto  # main
  # The time limit of the whole command. The first classifier and the final evaluation are always made, so a very short limit
  # is overrun.
  minutes: null  # main
  # The most steps. With 0 there is no search, and the run keeps `prompt.init`.
  steps: null
  # The most steps without a new best in the running mean reward.
  patience: null
  # The most tokens, for a model behind an API.
  tokens: null  # task_lm=endpoint

cache:
  # Whether what the models compute is kept on disk.
  enabled: true
  # Where. Unset, it is `$PROMPTOPT_CACHE`, or else `~/.cache/promptopt`.
  dir: null
  # The size past which the least recently used entries are dropped.
  max_mb: 256

run:
  # The run's folder, which must be empty or new. Unset, it is made in `runs/`.
  dir: null  # main
  # The time between checkpoints.
  checkpoint_seconds: 15

tracker:
  # Set it with `tracker=`.
  # name: (from the preset)
  # The project's name in Weights & Biases.
  project: promptopt

workers:
  # Set it with `workers=`.
  # name: (from the preset)  # workers=ray
  # The Ray workers. Unset, as many as fit, or one for each GPU.
  count: null  # workers=ray
  # The CPUs of each. Unset, half of the smallest node's or a GPU's share, up to 4.
  threads: null  # workers=ray
  # A running cluster's `HOST:PORT`, or `auto`.
  address: null  # workers=ray

# The seed of the search.
seed: 0  # main
# `cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes CUDA, then MPS, then the CPU.
device: auto  # main
