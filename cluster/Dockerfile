# One image for heads and workers. From the top of a checkout:
#   docker build -f cluster/Dockerfile -t rollmesh:0.1.0 .
# CUDA's libraries come with PyTorch's wheels, and its driver from the host.
FROM python:3.11-slim-bookworm

# gcc and g++ are for Triton, rsync and sudo for `ray up`, wget for KubeRay's probes, Xvfb for the practice desktop.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ gcc openssh-client procps rsync sudo wget xvfb \
    && rm -rf /var/lib/apt/lists/*

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    VLLM_NO_USAGE_STATS=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    UV_SYSTEM_PYTHON=1 \
    UV_COMPILE_BYTECODE=1 \
    UV_NO_CACHE=1

# Extras of pyproject.toml, with commas between them. Leave it empty for a cluster without GPUs.
ARG EXTRAS=vllm
WORKDIR /opt/rollmesh

# The dependencies take several GB, so they get a layer that a change of the code leaves alone.
# boto3 is for Ray's autoscaler on AWS.
COPY pyproject.toml ./
COPY requirements/constraints.txt requirements/
RUN pip install --no-cache-dir uv==0.13.15 \
    && uv pip install -c requirements/constraints.txt -r pyproject.toml ${EXTRAS:+"--extra=$EXTRAS"} boto3

COPY . .
RUN uv pip install --no-deps --editable .

CMD ["rollmesh", "--help"]
