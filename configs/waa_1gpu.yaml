# Qwen2.5-VL-3B on one Windows Agent Arena VM and one GPU (docs/desktop.md). Add the VM and a task:
#
#   rollmesh train --config waa_1gpu tasks.waa.config.server_url=http://VM:5000 \
#       tasks.waa.config.evaluate_url=http://VM:5051 tasks.waa.config.task_id=UUID
#
# or give them in a VAGEN file whose data_source is waa: tasks=train_waa.yaml
#
# Float32 weights, gradients and AdamW's moments take 16 bytes a trained parameter, about 50 GB here, so this needs an
# 80 GB card. On 24 GB, choose a smaller model:
#   model.path=HuggingFaceTB/SmolVLM-500M-Instruct model.max_context=8192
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
engine: {gpu_memory_utilization: 0.2}
algorithm: {name: gigpo, gamma: 0.95, step_weight: 1.0}
optim: {lr: 1.0e-6}
learner: {gradient_checkpointing: true}
eval: {every: 5, episodes: 2}   # each takes the VM for minutes
faults: {patience: 1800}        # time to repair a tunnel
run: {steps: 10, save_every: 10}
