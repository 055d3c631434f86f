"""`python -m rollmesh.jobs.cli`."""

from rollmesh.jobs.cli import main

if __name__ == "__main__":
    main()
