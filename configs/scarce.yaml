# For few and slow machines, with any task: an update after every 16 episodes, where the default waits for 32.
# Replay, reuse and selection are left out, since none has been shown to save episodes (docs/figures.md).
rollout: {n: 4, groups: 4}
