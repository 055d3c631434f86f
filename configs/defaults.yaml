# Every key, with its default. Files given with --config, then key=value arguments, are merged over this.
# The comments become docs/reference/generated/config.md, which has a task's keys too.

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct  # a name on the Hugging Face hub, or a folder
  dtype: auto                # auto | float32 | bfloat16; auto is bfloat16 on GPUs. Master weights are always float32
  max_context: null          # tokens; the model's own limit applies too
  stop_tokens: null          # tokens that end a reply; null is the model's own
  chat_template: null        # a Jinja file, or a model to take it from; null is the model's own
  chat_template_kwargs: {}   # handed to the chat template
  processor_kwargs: {}       # handed to a vision model's processor, such as {size: {longest_edge: 512}}
  freeze_vision: false       # train a vision model's language part alone
  lora_rank: 0               # 0 trains every weight; above that, LoRA adapters alone, which want about 10x the lr
  lora_alpha: null           # null is twice the rank
  lora_targets: null         # names of linear layers or experts' weights, such as [q_proj, v_proj]; null is all
  quantization: none         # none | nf4: 4-bit base weights beneath LoRA, through bitsandbytes

tasks:                       # name -> task, or the path of a file that holds such a mapping
  maze:
    env: maze
    max_turns: 3
    reply_prefix: I go
    max_tokens: 1
    holdout: 0.15

data:
  train: null                # task names, or {task, groups, n, max_tokens, temperature}; null is each task you define
  eval: null                 # likewise; null is the training tasks
  demos: null                # chat data to imitate, or a run's folder for its successes; or a list of those

rollout:
  n: 8                       # episodes on each item, compared with each other
  groups: 4                  # items a step, for each task
  max_tokens: 32             # for each reply, unless the task sets its own
  temperature: 1.0           # from 0.01 to 2
  max_staleness: 0           # updates by which a batch's weights may lag; above 0, sampling runs ahead of training
  max_concurrent: 64         # episodes at once, for each task that does not set its own
  turn_limits: []            # turn limits that take over from each other, such as [8, 12, 15], in place of max_turns
  turn_limit_every: 80       # steps that each of them lasts

engine:
  name: auto                 # auto | vllm | transformers | scripted; auto is vLLM where it is installed and can run the model
  replicas: 1                # copies of the sampler
  tensor_parallel: 1         # GPUs for each replica (vLLM)
  gpu_memory_utilization: 0.8  # vLLM's share of each GPU
  cache_gib: 2               # key-value cache of the Transformers engine, and of vLLM on CPUs
  deterministic: false       # sample one request at a time, which is slow, so that a run repeats bit for bit
  vllm: {}                   # further arguments for vLLM's EngineArgs
  replies: []                # scripted: the reply at turn 1, turn 2, ...; the last repeats
  attach: null               # the name of a Policy that `rollmesh serve` keeps up, to use in place of a run's own
  url: null                  # evaluation only: an OpenAI-compatible server, whose model is named by model.path

algorithm:
  name: grpo                 # grpo | gigpo | ppo | rloo | reinforce_pp | reinforce_pp_baseline | module:function
                             # sft | distill: learn from data.demos alone, or from teacher.path alone
  loss: clip                 # clip | gspo | cispo | module:function (docs/guides/algorithms.md)
  scale_by_std: true         # divide a group's centred rewards by their standard deviation
  gamma: 0.95                # gigpo, ppo and reinforce_pp: the discount from one turn to the next
  lam: 0.95                  # ppo: GAE's lambda, from one turn to the next
  whiten: true               # ppo and reinforce_pp*: give the batch's advantages mean 0 and variance 1
  step_weight: 1.0           # gigpo: the weight of a turn's own term, beside the episode's
  clip_low: 0.2              # the probability ratio is clipped to [1 - clip_low, 1 + clip_high]
  clip_high: 0.2             # the upper side of that clip; DAPO raises it to 0.28
  dual_clip: null            # clip and gspo: above 1, the largest ratio that counts where the advantage is negative
  entropy_coef: 0.0          # the weight of the entropy bonus
  epochs: 1                  # passes over each batch
  minibatches: 1             # optimizer steps in each pass
  minibatch_episodes: null   # or else: the most episodes in an optimizer step
  minibatch_turns: null      # or else: an optimizer step for each so many turns. Episodes stay whole
  loss_mean: token           # token | sequence: each sampled token weighs the same, or each episode
                             # sequence_sum | constant: the mean of the episodes' sums; or that, over loss_scale
  loss_scale: null           # loss_mean=constant: the divisor; null is the longest reply allowed
  importance: auto           # stale | all | auto: the tokens that get an importance weight; auto is all in bfloat16
  importance_cap: 5.0        # the largest importance weight of a token
  over_cap: mask             # mask | clamp: a token above the cap is left out, or weighs as much as the cap

reward:
  normalize: auto            # identity | mean | mean_std | asym_clip; auto follows scale_by_std, and is identity for ppo
  grouping: group            # group | task | batch: the episodes that are normalised together
  turn_discount: 1.0         # a turn's share of its episode's advantage, for each turn that follows it
  overlong_buffer: 0         # DAPO's length penalty starts this many tokens below overlong_limit; 0 turns it off
  overlong_limit: null       # an episode's sampled tokens; null measures its longest reply against the longest allowed
  overlong_factor: 1.0       # the penalty at the limit
  per_turn: false            # score each turn with its episode's reward, and compare a group's turns, as verl-agent does
  invalid_penalty: 0.0       # with per_turn: taken from the score of each invalid turn

filter:                      # groups that are scored but not trained on
  drop_equal: false          # train on no group whose episodes all scored alike
  keep: 1.0                  # the share of each task's groups to train on
  by: std                    # std | std_rev: keep those whose rewards vary most, or least
  metric: reward             # what the filter looks at: reward, success, or the name of a component of the reward
  refill: 0                  # with drop_equal: further batches that a step may play, to replace such groups (DAPO)

imitation:                   # of data.demos (docs/guides/few-episodes.md)
  batch: 16                  # demonstrations a step
  warmup_steps: 0            # the run's first steps, which play nothing and only imitate
  warmup_lr: null            # takes the place of optim.lr in those
  weight: 1.0                # of the demonstrations beside the first batch that is played; 0 leaves them out from there
  fade_steps: null           # steps over which that weight falls to 0; null is the rest of the run

teacher:                     # on-policy distillation
  path: null                 # a model with the policy's tokenizer, which scores each sampled token
  coef: 1.0                  # a token's advantage gains this times the teacher's log-prob less the policy's

replay:                      # training again on what has been played
  successes: 0               # earlier successes to imitate, for each group that had none
  weight: 1.0                # of their cross-entropy, beside the policy loss
  updates: 0                 # further updates in each step, each on one recent batch
  batches: 4                 # the steps that count as recent, the present one included

selection:                   # choosing items by their running pass rate
  candidates: 0              # items to consider for each group, beside those that have passed before; 0 turns it off
  decay: 0.5                 # the share of an item's record that remains each time that it is played again

kl:                          # from model.path as it was loaded
  coef: 0.0                  # with 0, no reference policy is loaded
  where: loss                # loss | reward: where the penalty is applied
  estimator: low_var_kl      # kl | low_var_kl: the log-ratio itself, or the estimator known as k3

critic:                      # ppo
  kind: head                 # head: a value head on the policy | separate: a model and an optimizer of its own
  path: null                 # separate: its model, with the policy's tokenizer; null is model.path
  lr: null                   # separate: null is optim.lr
  head_lr: 1.0e-4            # for the value head itself, which starts from zero
  coef: 0.5                  # head: the weight of the value loss, beside the policy's
  clip: null                 # how far a value may move within a step and still lower the loss
  warmup_steps: 0            # steps in which the critic alone is trained

optim:                       # AdamW
  lr: 2.0e-5                 # the learning rate
  betas: [0.9, 0.999]        # the decay rates of AdamW's two moments
  eps: 1.0e-8                # added to AdamW's denominator
  weight_decay: 0.0          # decoupled weight decay
  grad_clip: 1.0             # largest gradient norm; 0 turns clipping off
  warmup_steps: 0            # steps over which the learning rate rises to lr
  decay: none                # none | linear | cosine, from the end of the warm-up to the end of the run
  min_lr_ratio: 0.0          # where the decay ends, as a share of lr

learner:
  backend: fsdp              # fsdp | deepspeed: what shards the model among the workers
  zero_stage: 2              # deepspeed: 2 shards gradients and optimizer state, and 3 the weights too
  offload_optimizer: false   # keep Adam's moments in host memory
  offload_parameters: false  # keep the weights there too
  workers: 1                 # training processes, one for each GPU
  packing: auto              # tree | flat | auto; auto is tree where the start-up check finds it exact
  token_budget: null         # tokens in a forward pass; null is the most that fits on GPUs, by `rollmesh plan`, and 768 on CPUs
  gradient_checkpointing: false  # save memory by computing activations again in the backward pass
  max_logprob_gap:           # the run stops when sampler and learner differ by more, on average per token
    float32: 1.0e-3          # the limit where model.dtype is float32
    bfloat16: 0.1            # the limit where it is bfloat16

eval:
  every: 10                  # steps; also before the first and after the last. 0 turns evaluation off
  at_start: true             # false leaves out the evaluation before the first step
  episodes: 64               # items for each task; at most its held-out rows
  n: 1                       # episodes on each item, for pass@k
  temperature: 0.0           # 0 is greedy
  rows: held_out             # held_out | train | all; `rollmesh eval` alone may take the last two, and `all` needs a data set

faults:
  retries: 2                 # further attempts at a faulty episode before it is dropped
  patience: 300              # seconds to go on trying in an outage; an episode under way may finish
  sample_timeout: 600        # seconds for one reply, queueing and a replica's restart included
  learner_timeout: 3600      # seconds for one update
  restarts: 10               # dead or hung parts that a run replaces in a row, without a new episode or step in between

cluster:
  placement: auto            # apart | colocated | auto; auto shares GPUs only when there are too few
  start_timeout: 1200        # seconds for each part to get its resources and load the model
  dashboard: false           # a private cluster also runs Ray's dashboard, on loopback
  local: false               # run it all in the calling process, without Ray: for debuggers, notebooks and one GPU
  session_processes: null    # shared by the episodes that need no machine; null is half of the cores, and at most 4
  collectors: 1              # processes on the driver's node that play groups in turn; each has one core at most

run:
  dir: null                  # a folder or s3://bucket/prefix; null is runs/<tasks>-seed<seed>
  steps: 12                  # batches to play and train on
  epochs: null               # passes over the training rows, in place of steps; given both, the run ends at the first
  seed: 0                    # with the step, it decides the items and the sampling seeds
  save_every: 10             # steps; the last step and a new best are saved too. 0 saves only those
  save_minutes: 30           # also save after a step that ends this long after the last save; 0 turns that off
  keep: 2                    # recent checkpoints to keep
  keep_best: true            # also keep the checkpoint with the best evaluation
  init_from: null            # a checkpoint or a run folder whose weights start this run
  viewer: true               # serve the run's pages on loopback while it lasts
  loggers: [console]         # any of console, wandb and tensorboard
  name: null                 # in W&B and the Ray dashboard; null is the folder's name
  project: null              # W&B's; null is WANDB_PROJECT, or else rollmesh
  group: null                # W&B's; null is one for each sweep
  sample_episodes: 4         # shown in W&B and TensorBoard at step 1, every tenth step and each evaluation
  callbacks: []              # functions to call after each step, as module:function (docs/guides/python.md)
