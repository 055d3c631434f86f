"""The child process of `rollmesh doctor` and `rollmesh check`."""

from rollmesh.doctor.child import serve

if __name__ == "__main__":
    serve()
