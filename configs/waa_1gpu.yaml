# Qwen2.5-VL-3B with LoRA on one Windows Agent Arena VM and one 24 GB GPU (docs/guides/desktop.md). Add a VM and task:
#
#   rollmesh train --config waa_1gpu tasks.waa.config.server_url=http://VM:5000 \
#       tasks.waa.config.evaluate_url=http://VM:5051 tasks.waa.config.task_id=UUID
#
# or give them in a VAGEN file whose data_source is waa: tasks=train_waa.yaml
#
# Sampling and training take turns on the card, and each holds 7.5 GB of frozen bfloat16 weights. Training every weight
# takes about 50 GB, so on an 80 GB card you can add:
#   model.lora_rank=0 optim.lr=1e-6 engine.gpu_memory_utilization=0.2
#
# It is sized for a g5.2xlarge (cluster/aws-g5.yaml). A g5.xlarge has too little host memory:
#
#   rollmesh plan --config waa_1gpu --gpus 1xA10G --host-gib 32
model:
  path: Qwen/Qwen2.5-VL-3B-Instruct
  max_context: 16384
  freeze_vision: true
  lora_rank: 16
tasks:
  waa:
    env: waa
    config: {max_steps: 15}
    max_tokens: 512
    images: {max_side: 1024, keep: 2}
rollout: {n: 4, groups: 1}   # the four episodes take turns on the VM
engine: {gpu_memory_utilization: 0.6}
algorithm: {name: gigpo, gamma: 0.95, step_weight: 1.0}
optim: {lr: 1.0e-5}
learner: {token_budget: 4096, gradient_checkpointing: true}
eval: {every: 5, episodes: 2}   # each takes the VM for minutes
faults: {patience: 1800}        # time to repair a tunnel
run: {steps: 10, save_every: 10}
