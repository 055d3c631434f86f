# Asynchronous training as SETA trains its terminal agent: sampling runs up to two updates ahead. Eight 80 GB GPUs, four
# for each side, and Docker (docs/guides/terminal.md). It plays the sample tasks until you give it a table or a folder:
#
#   rollmesh train --config seta_async tasks.terminal.config.path=dataset/mine_convert/train.parquet
#
# It is sized for a p5.48xlarge:
#
#   rollmesh plan --config seta_async --gpus 8xH100 --host-gib 2048
model:
  path: Qwen/Qwen3-8B
  max_context: 28672
tasks:
  terminal:
    env: terminal
    max_turns: 20
    config: {path: samples, agent_timeout: 300}
rollout:
  n: 16
  groups: 16
  max_tokens: 10240
  max_staleness: 2
  max_concurrent: 256   # a whole batch, with a container for each episode
engine: {replicas: 4}
algorithm:
  name: grpo
  clip_low: 0.4
  clip_high: 0.4
  importance_cap: 5.0
  over_cap: mask
reward: {normalize: mean_std, grouping: batch, turn_discount: 0.9}
optim: {lr: 1.7e-5}
learner: {workers: 4, gradient_checkpointing: true}
cluster: {placement: apart}
faults: {sample_timeout: 1800}   # replies are long
run: {steps: 200}
