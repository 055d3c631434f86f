site_name: rollmesh
theme: readthedocs
strict: true
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Start:
      - start/install.md
      - start/first-run.md
      - start/own-data.md
      - start/gpu.md
      - start/glossary.md
  - Guides:
      - guides/rewards.md
      - guides/own-environment.md
      - guides/own-agent.md
      - guides/machines.md
      - guides/python.md
      - guides/algorithms.md
      - guides/models.md
      - guides/memory.md
      - guides/clusters.md
      - guides/sweeps.md
      - guides/monitoring.md
      - guides/evaluation.md
      - guides/checkpoints.md
      - guides/recovery.md
      - guides/text-tasks.md
      - guides/terminal.md
      - guides/desktop.md
      - guides/incidents.md
      - guides/env-servers.md
  - Reference:
      - reference/configuration.md
      - reference/generated/config.md
      - reference/generated/environments.md
      - reference/generated/commands.md
      - reference/families.md
      - reference/python.md
      - reference/environment.md
      - reference/run-folder.md
      - reference/generated/diagnoses.md
      - reference/http.md
      - reference/verl.md
      - reference/generated/verl-keys.md
      - reference/architecture.md
      - reference/development.md
  - figures.md
  - status.md
