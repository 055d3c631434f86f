"""What the tests share: tiny models, environments that misbehave on request, and meshes to run them on."""
