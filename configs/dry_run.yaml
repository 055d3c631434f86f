# The whole mesh without a model: every episode gets these replies, and nothing is learned.
engine:
  name: scripted
  replies: [" north", " east"]
run:
  steps: 2
