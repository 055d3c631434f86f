"""The child process of `rollmesh doctor`."""

from rollmesh.doctor.child import serve

if __name__ == "__main__":
    serve()
