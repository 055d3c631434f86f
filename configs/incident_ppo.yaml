# Actor-critic PPO as incident-commander trains it, for environments too scarce to play an item twice: a value head, LoRA
# and four episodes an update. rollout.groups=1 makes it one. One 8 GB GPU. It trains on the simulator, or
# on a cluster that `rollmesh incident up` has prepared:
#
#   rollmesh train --config incident_ppo tasks.incident.config.context=kind-kind
#
# It is sized for a desktop computer:
#
#   rollmesh plan --config incident_ppo --gpus 1x8GB --host-gib 16
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
  max_context: 8192
  lora_rank: 8
tasks:
  incident: {env: incident}
rollout: {n: 1, groups: 4, max_tokens: 256}
engine: {gpu_memory_utilization: 0.5, cache_gib: 1}
algorithm: {name: ppo}
critic: {kind: head}
optim: {lr: 1.0e-5}
learner: {token_budget: 2048, gradient_checkpointing: true}
eval: {every: 50, episodes: 8}
run: {steps: 200}
