# SmolVLM learns from screenshots, on a CPU. Start `rollmesh desktop` first.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze_vision: true
  processor_kwargs: {size: {longest_edge: 512}}
tasks:
  colours:
    env: waa
    config:
      server_url: http://127.0.0.1:5000
      evaluate_url: http://127.0.0.1:5050
      task_id: match-colour-{0..59}
      max_steps: 1
      action_wait: 0
      setup_wait: 0
      settle: 2
    holdout: 0.5
    # A model this small is given all of its reply but one digit.
    system_prompt: ""
    reply_prefix: " CLICK(y=0.9, x=0."
    reply_suffix: ")"
    max_tokens: 1
rollout: {n: 4, groups: 4}
eval: {every: 10}
run: {steps: 30, save_every: 0, keep: 1}
