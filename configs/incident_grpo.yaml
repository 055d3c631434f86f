# GRPO as incident-commander trains it on a small card: LoRA over 4-bit weights. One 8 GB GPU. It trains on the
# simulator, or on a cluster that `rollmesh incident up` has prepared:
#
#   rollmesh train --config incident_grpo tasks.incident.config.context=kind-kind
#
# It is sized for a desktop computer:
#
#   rollmesh plan --config incident_grpo --gpus 1x8GB --host-gib 16
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
  max_context: 8192
  lora_rank: 8
  quantization: nf4
tasks:
  incident: {env: incident}
rollout: {n: 4, groups: 1, max_tokens: 256}
engine: {name: transformers, cache_gib: 1}
algorithm: {name: grpo}
optim: {lr: 1.0e-5}
learner: {token_budget: 2048, gradient_checkpointing: true}
eval: {every: 25, episodes: 8}
run: {steps: 50}
