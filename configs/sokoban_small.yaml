# Sokoban that the default model learns on a CPU: 6 x 6 rooms that one push solves. The reply is prefilled but for one
# token, and each thing in a room is one token, since a step costs what its tokens cost.
#
#   rollmesh train --config sokoban_small
tasks:
  sokoban:
    agent_type: sokobanAgent
    agent_config:
      system_prompt: Push the box onto the goal. Move up, down, left or right.
      prompt: ""
      use_custom_prompt: true
      use_think_answer_token: false
      max_turns: 1
      max_actions_per_turn: 1
      format_penalty: -2  # or the entropy bonus would spread the model over its whole vocabulary
    env_config:
      dim_room: [6, 6]
      search_depth: 1
      grid_lookup: {0: "#", 1: ".", 2: " goal", 3: " done", 4: " box", 5: " you", 6: " here"}
      action_lookup: {1: Move up, 2: Move down, 3: Move left, 4: Move right}
    reply_prefix: Move
    max_tokens: 1
rollout: {n: 24, groups: 12}
algorithm: {entropy_coef: 0.1}
optim: {lr: 2.0e-5, warmup_steps: 4}
eval: {every: 20, episodes: 228}  # these hold 200 different rooms
run: {steps: 60, save_every: 0}
