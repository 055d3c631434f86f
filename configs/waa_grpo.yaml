# Qwen2.5-VL-3B by GRPO on one Windows Agent Arena VM and four 24 GB GPUs (docs/guides/desktop.md). Add the VM and a
# task:
#
#   rollmesh train --config waa_grpo tasks.waa.config.server_url=http://VM:5000 \
#       tasks.waa.config.evaluate_url=http://VM:5051 tasks.waa.config.task_id=UUID
#
# or give them in a VAGEN file whose data_source is waa: tasks=train_waa.yaml
#
# Sampling and training take turns on all four GPUs. The learner's state, about 50 GB, waits in host memory.
#
# It is sized for a g5.12xlarge (cluster/aws-g5-4gpu.yaml):
#
#   rollmesh plan --config waa_grpo --gpus 4xA10G --host-gib 192
model:
  path: Qwen/Qwen2.5-VL-3B-Instruct
  max_context: 16384
tasks:
  waa:
    env: waa
    config: {max_steps: 15}
    max_tokens: 512
    images: {max_side: 1024, keep: 2}
rollout: {n: 4, groups: 1}   # the four episodes take turns on the VM
engine: {gpu_memory_utilization: 0.5}   # one replica is enough for one VM
algorithm: {name: grpo}
optim: {lr: 1.0e-6, weight_decay: 0.01}
learner:
  workers: 4
  offload_parameters: true
  offload_optimizer: true
  token_budget: 4096
  gradient_checkpointing: true
cluster: {placement: colocated}
eval: {every: 5, episodes: 1}   # each takes the VM for minutes
faults: {patience: 1800}        # time to repair a tunnel
run: {steps: 10, save_every: 10}
