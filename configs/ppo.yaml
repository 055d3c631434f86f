# Actor-critic PPO, with a value head on the policy. `python jobs/ppo.py` starts from this.
algorithm: {name: ppo}
