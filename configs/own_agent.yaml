# The default model learns the maze through an agent that knows only the openai client. See docs/guides/own-agent.md.
tasks:
  maze_agent:
    env: rollmesh.envs.maze_agent:play
    holdout: 0.15
