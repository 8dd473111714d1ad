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
  # A folder with files named `train`, `dev` and `test`, or a folder that `datasets` wrote with `save_to_disk`.
  dir: null
  # The labelled rows: a file, or a list such as `[old.csv,new.csv]`. If two files label one text, the later file wins.
  train: null  # main
  # The labelled rows that are used to choose between prompts. Unset, they are drawn from train.
  dev: null  # main
  # The labelled rows that give the reported score. If this and `data.dev` are unset, they are drawn from train.
  test: null  # main
  # A file of texts without labels. The run labels them itself, and then learns from them too.
  unlabelled: null  # main
  # The folder of an earlier run, whose classifier labels the unlabelled texts. Data that you do not name is taken from
  # that run too.
  teacher: null  # main
  # A data set on the Hugging Face hub, as `ID` or `ID:CONFIG`. A local copy of such a data set works too.
  hub: null  # main
  # The folder that holds the paper's data, for presets such as `task=sst2`.
  root: null
  # The split that is read from `data.root`. Unset, it is `16-100`.
  split: null
  # The column that holds the texts: its name, its number from 1, or a path into JSON.
  text: null  # main
  # The column that holds the labels: its name, its number from 1, or a path into JSON.
  label: null  # main
  # In generation, the column that holds the wanted outputs.
  reference: null
  # Whether the first row names the columns. Unset, that is detected.
  header: null
  # The files' encoding, such as `cp1252`. Unset, it is detected.
  encoding: null
  # The character between cells. Unset, a comma, tab, semicolon or bar is detected.
  separator: null
  # The quotation mark around a cell that holds a separator.
  quote: double
  # More values that mark a row as unlabelled, such as `[-1,skip]`. With `[]`, every value is a class.
  no_label: null
  # How many rows of each class go into train, and how many into dev.
  shots: null
  # The seed that splits and samples the rows.
  seed: 0
  # The most test rows that a run scores. `promptopt eval` scores them all.
  max_test: 2500

task:
  # The name of the task's preset.
  name: classify
  # The task LM's input. In classification, the default is `{text} {prompt} {mask} .`, where `{mask}` is the blank.
  # Another slot, such as `{title}`, is filled from the column of that name. Only a masked model can have a slot after
  # `{mask}`.
  template: null  # main
  # A preset's template for masked models, used when `task.template` is unset.
  masked_template: null
  # A hand-written prompt to compare with, such as `It was`.
  manual: null  # main
  # The labels in order, spelt as in the data. Unset, they are read from the data.
  labels: null  # main
  # The words that stand for the labels, such as `[bad,good]` or `{negative:[bad,awful],positive:good}`. `names` uses
  # the labels' names, and `auto` finds words from the data. Unset, the run chooses between those two.
  words: null  # main
  # Whether a space is put before each label word.
  word_space: true
  # Whether each label's score gets an offset that corrects the model's bias. With `auto`, the offsets are kept if they
  # help on dev.
  calibrate: false
  # How the model's answer becomes a label: `words` compares label words, and `fitted` trains a head. `auto` trains a
  # head if the model is local.
  verbalizer: words  # main
  # The head's sentence embedder: a hub id or a folder. `auto` is all-mpnet-base-v2, and `null` is none.
  embedder: auto
  # The models that the head may use beside the task LM and the embedder. `auto` leaves that to `task.effort`, and `[]`
  # adds none.
  readers: auto
  # How many models a classifier uses. `fast` uses only the embedder, `balanced` adds those that are worth their time,
  # and `accurate` adds all that help.
  effort: balanced  # main
  # The question that a reader such as Flan-T5 is asked about each text. Unset, it is made from the labels' names.
  question: null
  # How common each label is in real use, such as `{spam:1,ham:9}`. `auto` estimates that from the unlabelled rows, and
  # `labelled` takes it from the labelled ones.
  shares: auto  # main
  # A JSON file of your application's chat messages, with `{text}` where the text goes.
  messages: null
  # A sentence or two about the task. It is used to write a system prompt or an instruction.
  description: null
  # A sentence about each label whose name is vague, such as `{p1:The site is down.}`. Heads and instructions use these.
  descriptions: null  # main
  # A preset's folder under `data.root`.
  folder: null
  # A preset's hub id, columns and label values.
  hub: null
  # The kind of task, which the preset sets.
  kind: classify
  # In generation, how many outputs are sampled for each prompt and input.
  samples: 1
  # How many groups of `task.samples` outputs are drawn. The reward is the mean of each group's best.
  groups: 1  # task=style
  # In generation, each token is sampled from this many of the likeliest. With 1, decoding is greedy.
  top_k: 1
  # The text at which an output ends. Unset, it is the template's text after `{mask}`, a quote that the template leaves
  # open, or a line break.
  stop: null
  # The most tokens in an output. Unset, it is a little more than the longest wanted output in train. Without wanted
  # outputs, it is `max(1.5 n, n + 10)` for an input of n tokens.
  max_new_tokens: null
  # Whether outputs are put in lower case.
  lowercase: false
  # The style to write in, which is one of the data's labels.
  target: null  # task=style
  # The style of the inputs. Unset, the rows of every other style are inputs.
  source: null  # task=style
  # The classifier that judges style. Unset, the run trains one on your data.
  judge: null  # task=style
  # The label that `task.judge` gives to the target style.
  judge_label: null  # task=style
  # The encoder that measures how much of the input's content an output keeps.
  content_model: distilbert/distilroberta-base  # task=style
  # A classifier that judges fluency. Unset, perplexity is reported instead.
  fluency_model: null  # task=style
  # The class that `task.fluency_model` gives to fluent text. Unset, it is 1, as in CoLA.
  fluency_label: null  # task=style
  # The model that measures perplexity.
  perplexity_model: distilbert/distilgpt2  # task=style
  # The reward of `task=generate`. For a head, `accuracy` or `macro_f1` names the score to tune for, and by default it
  # is their sum.
  metric: token_f1
  # Your own reward, as `file.py:function`.
  reward: null

task_lm:
  # The model that the prompt is for: a hub id, a folder with safetensors weights, or a model's name on a server.
  # name: (from the preset)  # main
  # The task LM's commit, tag or branch on the hub.
  revision: null
  # The most tokens in an input. In a longer input, the end of the text is cut off.
  max_length: 512
  # The number format of the search. `auto` picks a faster one if it ranks prompts nearly as fp32 does.
  # With `fp32`, a head's readers are in fp32 too.
  precision: auto
  # The most tokens in a batch. Unset, it is chosen for the device.
  batch_tokens: null
  # The megabytes in which a causal model keeps the starts of inputs, so that it computes each only once.
  prefix_cache_mb: 512
  # Whether to use the chat template, or an endpoint's chat route.
  chat: auto
  # The address of an OpenAI-compatible server.
  url: null  # task_lm=endpoint
  # How many of the likeliest tokens the server is asked to list. With 0, the reply's text is read instead.
  logprobs: auto  # task_lm=endpoint
  # How many requests are sent at a time.
  concurrency: 8  # task_lm=endpoint
  # The seconds that a request may take.
  timeout: 60  # task_lm=endpoint
  # How often a failed request is sent again.
  retries: 6  # task_lm=endpoint
  # Fields that are added to each request, as in `task_lm.extra.reasoning_effort=low`.
  extra: {}  # task_lm=endpoint

policy_lm:
  # The frozen causal model that writes prompts. Prompts of words need a byte-level tokenizer, such as GPT-2's.
  name: distilbert/distilgpt2
  # The policy LM's commit, tag or branch on the hub.
  revision: null
  # The width of the adaptor's hidden layer.
  hidden: 256
  # How the adaptor starts. With `zero`, the first prompts follow the proposal's prior. `paper` is RLPrompt's start.
  init: zero
  # Each token of a prompt is sampled from this many of the likeliest. Unset, it is sampled from all.
  top_k: null
  # Text that the policy reads before it writes. It steers the words that `prompt.fluent` allows.
  context: null
  # A number that is added to every Q-value.
  logit_bias: 0.0
  # The trained part of the policy: a small network before the output layer, or LoRA weights.
  adaptor: mlp
  # Whether LoRA saves memory by computing activations twice, which is slower.
  gradient_checkpointing: false

proposer:
  # With `proposer=endpoint`, a model on a server drafts instructions beside the policy.
  # kind: (from the preset)  # proposer=endpoint
  # The address of the proposer's server.
  url: null  # proposer=endpoint
  # The name of the model on that server.
  name: null  # proposer=endpoint
  # Fields that are added to each request to the proposer.
  extra: {}  # proposer=endpoint

prompt:
  # What is learned: a few `words`, a readable `instruction`, or a `chat` request. `auto` chooses by the task and the
  # kind of model.
  style: auto  # main
  # How many labelled rows an instruction or a chat request shows as examples, up to 16.
  shots: 0
  # The number of tokens in a prompt, up to 64. An instruction may be shorter.
  length: 4  # main
  # What a prompt may contain. `words` allows whole, inoffensive English words, and `all` allows any token. `task_lm`
  # allows a masked task LM's own words, in any language.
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
  # Words or phrases that the prompt must contain.
  required: null

learner:
  # Set it with `learner=NAME`, or `learner=file.py:Class` for your own. The default depends on the recipe.
  # name: (from the preset)
  # Adam's learning rate. `learner=fitted_q` and `learner=ppo` have other defaults.
  lr: 1.5e-4
  # How the learning rate changes. `linear` and `cosine` lower it to 0. `plateau` halves it whenever the reward stops
  # rising.
  schedule: constant
  # With `learner.schedule=plateau`, the steps without a new best reward after which the rate is halved.
  plateau_steps: 10
  # The limit on the gradient's norm.
  clip: 5.0
  # The factor on the standardised rewards at the first step, for `sql`, `reinforce` and `ppo`.
  reward_scale: 1.0
  # The reward scale at the last step. Unset, it equals `learner.reward_scale`.
  final_reward_scale: null
  # A number that is added to the scaled reward. It applies with `learner.replay=0`.
  reward_shift: 0.0  # learner=sql
  # The reward scale is lowered while the policy's entropy is below this, in nats a token. That keeps the prompts
  # varied.
  min_entropy: 2.0
  # The most that the reward scale is multiplied by while the entropy is above `learner.min_entropy`. With
  # `learner.replay=0`, set it to 1.
  max_boost: 1.0
  # The rate at which the target adaptor follows the trained one.
  target_rate: 0.001  # learner=sql
  # How many past steps each update also learns from.
  replay: 0  # learner=sql
  # How many updates `sql` and `fitted_q` make in each step.
  updates: 1
  # The weight of the entropy in the loss.
  entropy_bonus: 0.0  # learner=reinforce
  # How many passes are made over a step's prompts.
  epochs: 4  # learner=ppo
  # How many prompts each update takes.
  minibatch: 8  # learner=ppo
  # The range that the probability ratio is clipped to.
  clip_range: 0.2  # learner=ppo
  # The weight of the value loss.
  value_weight: 0.5  # learner=ppo
  # The decay of generalised advantage estimation.
  gae_lambda: 0.95  # learner=ppo
  # The weight of the KL penalty.
  kl_weight: 0.25  # learner=ppo
  # The KL divergence to aim for, in nats a token. The run changes `learner.kl_weight` by up to a factor of ten to reach
  # it.
  kl_target: null  # learner=ppo

search:
  # How many prompts a step samples.
  prompts: 24
  # How many rows a step scores its prompts on.
  examples: auto
  # Whether the search first shortlists promising words, and then samples only those.
  propose: true
  # How many words that shortlist has for each position of the prompt.
  words: auto
  # The fraction of the budget that is kept to compare the best prompts at the end, by successive halving. With 0, the
  # policy's likeliest prompt is scored on dev at intervals instead.
  race: 0.2
  # With `search.race=0`, the steps between two scores on dev.
  validate_every: 10
  # Whether the run also chooses the order of the text, the prompt and the blank.
  layouts: false
  # In generation, whether all rows of a step get the same prompts. With `false`, each row gets its own samples.
  shared: true
  # The reward in classification.
  objective: brier
  # Whether the first steps forgive a prompt that favours one class.
  lenient_start: true
  # Whether the search takes many small steps. In those, a masked model's scores are estimated, which is faster.
  estimate: false

budget:
  # The most queries that the search may make. A query scores one prompt on one row. `auto` depends on the recipe.
  queries: auto  # main
  # The time limit of the whole command. The run says what it had to leave out.
  minutes: null  # main
  # The most steps that the search may take. With 0 there is no search, and the run keeps `prompt.init`.
  steps: null
  # The search stops after this many steps in which the running mean of the reward has reached no new best.
  patience: null
  # The most tokens that a run may use on a model behind an API. The final evaluation costs extra.
  tokens: null  # task_lm=endpoint

cache:
  # Whether the models' results are kept on disk for later runs.
  enabled: true
  # The cache's folder. Unset, it is `$PROMPTOPT_CACHE`, or else `~/.cache/promptopt`.
  dir: null
  # The cache's largest size in megabytes. The least recently used entries are dropped first.
  max_mb: 256

run:
  # The run's folder, which must be empty or new. Unset, a new one is made in `runs/`.
  dir: null  # main
  # The seconds between checkpoints.
  checkpoint_seconds: 15

tracker:
  # Where the steps' metrics are also logged. Set it with `tracker=`.
  # name: (from the preset)
  # The project's name in Weights & Biases.
  project: promptopt

workers:
  # With `workers=ray`, several processes score the prompts.
  # name: (from the preset)  # workers=ray
  # The number of Ray workers. Unset, it is as many as fit, or one for each GPU.
  count: null  # workers=ray
  # The CPUs of each worker, up to 4 by default. Unset, a worker gets half of the smallest node, or one GPU's part of
  # its node.
  threads: null  # workers=ray
  # The `HOST:PORT` of a running Ray cluster, or `auto` to find one.
  address: null  # workers=ray

# The seed of the search.
seed: 0  # main
# Where the models run: `cpu`, `cuda`, `cuda:N` or `mps`. `auto` prefers CUDA, then MPS, then the CPU.
device: auto  # main
