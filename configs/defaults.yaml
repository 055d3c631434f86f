# Every key, with its default. Files given with --config, then key=value arguments, are merged over this.

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct  # a name on the Hugging Face hub, or a folder
  dtype: auto                # auto | float32 | bfloat16; auto is bfloat16 on GPUs. Master weights are always float32
  max_context: null          # tokens; null is the model's own limit
  stop_tokens: null          # tokens that end a reply; null is the model's own
  chat_template_kwargs: {}   # handed to the chat template
  processor_kwargs: {}       # handed to a vision model's processor, such as {size: {longest_edge: 512}}
  freeze_vision: false       # train a vision model's language part alone
  lora_rank: 0               # only 0, full fine-tuning, is supported

tasks:                       # name -> task (docs/environments.md), or the path of a file that holds such a mapping
  maze:
    env: maze
    max_turns: 3
    reply_prefix: I go
    max_tokens: 1
    holdout: 0.15

data:
  train: null                # task names, or {task, groups, n, max_tokens, temperature}; null is each task you define
  eval: null                 # task names, or {task, max_tokens, temperature}; null is the training tasks

rollout:
  n: 8                       # episodes on each item, compared with each other
  groups: 4                  # items a step, for each task
  max_tokens: 32             # for each reply, unless the task sets its own
  temperature: 1.0           # from 0.01 to 2
  max_staleness: 0           # only 0, synchronous training, is supported

engine:
  name: auto                 # auto | vllm | transformers | scripted; auto is vLLM where a build for the device is installed
  replicas: 1
  tensor_parallel: 1         # GPUs for each replica (vLLM)
  gpu_memory_utilization: 0.8  # vLLM's share of each GPU
  cache_gib: 2               # key-value cache of the Transformers engine, and of vLLM on CPUs
  vllm: {}                   # further arguments for vLLM's EngineArgs
  replies: []                # scripted: the reply at turn 1, turn 2, ...; the last repeats

algorithm:
  name: grpo                 # grpo | gigpo
  scale_by_std: true         # divide a group's centred rewards by their standard deviation
  gamma: 0.95                # gigpo: the discount in a turn's return
  step_weight: 1.0           # gigpo: the weight of a turn's own term, beside the episode's
  clip_low: 0.2              # the probability ratio is clipped to [1 - clip_low, 1 + clip_high]
  clip_high: 0.2
  entropy_coef: 0.0
  epochs: 1                  # passes over each batch
  minibatches: 1             # optimizer steps in each pass

optim:                       # AdamW
  lr: 2.0e-5
  betas: [0.9, 0.999]
  eps: 1.0e-8
  weight_decay: 0.0
  grad_clip: 1.0             # largest gradient norm; 0 turns clipping off
  warmup_steps: 0
  decay: none                # none | linear | cosine, from the end of the warm-up to the end of the run
  min_lr_ratio: 0.0          # where the decay ends, as a share of lr

learner:
  backend: fsdp
  workers: 1
  packing: auto              # tree | flat | auto; auto is tree where the start-up check finds it exact
  token_budget: null         # tokens in a forward pass; null is 8192 on GPUs and 768 on CPUs. Lower it to save memory
  gradient_checkpointing: false
  max_logprob_gap:           # the run stops when sampler and learner differ by more, on average per token
    float32: 1.0e-3
    bfloat16: 0.1

eval:
  every: 10                  # steps; also before the first and after the last. 0 turns evaluation off
  episodes: 64               # for each task, greedy; at most one for each held-out row

faults:
  retries: 2                 # further attempts at a faulty episode before it is dropped
  patience: 300              # seconds to go on trying in an outage; an episode under way may finish
  sample_timeout: 600        # seconds for one reply, queueing and a replica's restart included
  learner_timeout: 3600      # seconds for one update

cluster:
  placement: auto            # apart | colocated | auto; auto shares GPUs only when there are too few
  start_timeout: 1200        # seconds for each part to get its resources and load the model

run:
  dir: null                  # null is runs/<tasks>-seed<seed>
  steps: 12
  seed: 0
  save_every: 10             # steps; the last step and a new best are saved too. 0 saves only those
  keep: 2                    # recent checkpoints to keep
  keep_best: true            # also keep the checkpoint with the best evaluation
  init_from: null            # a checkpoint or a run folder whose weights start this run
  loggers: [console]
