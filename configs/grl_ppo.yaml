# PPO as GRL trains its games: a separate critic, KL in the reward, and only the quarter of the groups whose rewards
# vary most. One 24 GB GPU. It holds no task:
#
#   rollmesh train --config grl_ppo tasks=my_tasks.yaml
#
# It is sized for a g5.2xlarge (cluster/aws-g5.yaml):
#
#   rollmesh plan --config grl_ppo --gpus 1xA10G --host-gib 32
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
  max_context: 8192
rollout: {n: 16, groups: 8, max_tokens: 400, max_concurrent: 128}
engine: {gpu_memory_utilization: 0.5}
algorithm:
  name: ppo
  gamma: 1.0
  lam: 1.0
  clip_high: 0.28
  entropy_coef: 0.001
  minibatch_episodes: 32
filter: {keep: 0.25, by: std}
kl: {coef: 0.001, where: reward, estimator: kl}
critic: {kind: separate, lr: 1.0e-5, clip: 0.5}
optim: {lr: 1.0e-6, weight_decay: 0.01}
learner: {gradient_checkpointing: true}
eval: {every: 10, episodes: 256}
run: {steps: 200, save_every: 0}
