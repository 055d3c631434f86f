# Qwen2.5-VL-3B on one Windows Agent Arena VM and four 24 GB GPUs (docs/guides/desktop.md). Add the VM and a task:
#
#   rollmesh train --config waa_4gpu tasks.waa.config.server_url=http://VM:5000 \
#       tasks.waa.config.evaluate_url=http://VM:5051 tasks.waa.config.task_id=UUID
#
# or give them in a VAGEN file whose data_source is waa: tasks=train_waa.yaml
#
# One GPU samples. The other three share the learner's state, about 50 GB, of which Adam's half waits on the host.
#
# It is sized for a g5.12xlarge (cluster/aws-g5-4gpu.yaml):
#
#   rollmesh plan --config waa_4gpu --gpus 4xA10G --host-gib 192
model:
  path: Qwen/Qwen2.5-VL-3B-Instruct
  max_context: 16384
  freeze_vision: true
tasks:
  waa:
    env: waa
    config: {max_steps: 15}
    max_tokens: 512
    images: {max_side: 1024, keep: 2}
rollout: {n: 4, groups: 1}   # the four episodes take turns on the VM
algorithm: {name: gigpo, gamma: 0.95, step_weight: 1.0}
optim: {lr: 1.0e-6}
learner: {workers: 3, token_budget: 4096, gradient_checkpointing: true, offload_optimizer: true}
eval: {every: 5, episodes: 2}   # each takes the VM for minutes
faults: {patience: 1800}        # time to repair a tunnel
run: {steps: 10, save_every: 10}
