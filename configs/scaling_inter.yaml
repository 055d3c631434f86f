# ScalingInter, as AgentGym-RL trains on WebArena: GRPO under a turn limit that grows. Eight 80 GB GPUs, on which
# sampling and training take turns. It holds no task. Start AgentGym's server, and add one (docs/guides/env-servers.md):
#
#   # webarena.yaml
#   tasks:
#     webarena:
#       env: agentgym
#       config: {name: webarena, url: "http://127.0.0.1:36005", items: AgentItemId/webarena_train.json}
#       timeouts: {reset: 600, step: 600}
#
#   rollmesh train --config scaling_inter --config webarena.yaml
#
# Epochs need a task that is a data set. For any other, such as babyai without items, add run.epochs=null run.steps=240.
#
# It is sized for a p5.48xlarge:
#
#   rollmesh plan --config scaling_inter --gpus 8xH100 --host-gib 2048
model:
  path: Qwen/Qwen2.5-7B-Instruct
  max_context: 14848
rollout:
  n: 4
  groups: 32
  max_tokens: 512
  max_concurrent: 128   # the whole batch; lower it to what your servers take
  turn_limits: [8, 12, 15]
  turn_limit_every: 80
engine: {replicas: 8, gpu_memory_utilization: 0.7}
algorithm: {name: grpo, entropy_coef: 0.001, minibatch_episodes: 16}
kl: {coef: 0.001, where: loss, estimator: low_var_kl}
optim: {lr: 1.0e-6, weight_decay: 0.01}
learner: {workers: 8, gradient_checkpointing: true}
cluster: {placement: colocated}
run: {epochs: 25, save_every: 25}
