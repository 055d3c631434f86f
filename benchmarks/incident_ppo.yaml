# incident_ppo in a shape for a CPU: one turn, in which SmolLM2-135M chooses which of two services to roll back.
#
#   rollmesh train --config incident_ppo --config benchmarks/incident_ppo.yaml
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
tasks:
  incident:
    config: {faults: [oom_kill, crashloop]}
    max_turns: 1
    reply_prefix: '{"action_type": "rollback_deployment", "params": {"deployment": "payments-'
    reply_suffix: '"}}'
rollout: {groups: 16, max_tokens: 1}
engine: {name: transformers}
optim: {lr: 2.0e-4}
learner: {gradient_checkpointing: false}
eval: {every: 0}
run: {steps: 20, save_every: 0}
