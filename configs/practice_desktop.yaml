# SmolVLM learns from screenshots, on a CPU. Start `rollmesh desktop` first.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze_vision: true
  processor_kwargs: {size: {longest_edge: 512}}
tasks:
  sign:
    env: waa
    config:
      server_url: http://127.0.0.1:5000
      evaluate_url: http://127.0.0.1:5050
      task_id: read-sign-{0..59}
      max_steps: 1
      action_wait: 0
      setup_wait: 0
      settle: 2
    holdout: 0.5
    # A model this small is given all of its reply but one digit.
    system_prompt: ""
    reply_prefix: ' KEY(key="'
    reply_suffix: '")'
    max_tokens: 1
rollout: {n: 4, groups: 6}
optim: {lr: 1.0e-5}
eval: {every: 2}
run: {steps: 6, save_every: 0, keep: 1}
