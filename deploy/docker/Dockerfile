# All four of Tercet's images. Build from the repository's root, with `make images` or:
#   docker build -f deploy/docker/Dockerfile --build-arg IMAGE=render .

# gateway, render, worker-cpu or worker-cuda
ARG IMAGE=gateway
# Debian, with CPython, pip and Python's headers under /usr/local. Name a digest for a build that repeats exactly.
ARG BASE_IMAGE=docker.io/library/python:3.11-slim-trixie
# For an engine with no cache of steps: an image that `--target libraries` built, in place of that stage.
ARG LIBRARIES_IMAGE=libraries


# Empty, unless `--build-context wheels=FOLDER` takes its place. pip looks here as well as in its index.
FROM scratch AS wheels


FROM ${BASE_IMAGE} AS package
COPY deploy/docker/pip-install constraints.txt /opt/tercet/
RUN --mount=type=secret,id=ca-bundle --mount=type=secret,id=pip-conf --mount=type=bind,from=wheels,target=/mnt \
    /opt/tercet/pip-install hatchling
COPY . /source
RUN pip install --no-cache-dir --no-index --no-deps --no-build-isolation --root-user-action ignore \
    --no-warn-script-location --root /package /source


FROM ${BASE_IMAGE} AS base
# The base has no bytecode for the standard library, and with a read-only root every process would compile it anew.
RUN groupadd --gid 10001 tercet \
    && useradd --uid 10001 --gid 10001 --home-dir /cache --no-log-init --shell /usr/sbin/nologin tercet \
    && install -d -o 10001 -g 10001 /cache \
    && python -m compileall -q -j 0 -x '/(site-packages|tests?|idlelib|lib2to3|tkinter|turtledemo)/' \
       "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
# Before any CMD, which a later ENTRYPOINT would clear.
ENTRYPOINT ["tercet"]

FROM base AS base-gateway
CMD ["gateway"]

FROM base AS base-render
CMD ["render"]

FROM base AS base-worker-cpu
CMD ["worker"]

FROM base AS base-worker-cuda
# Triton compiles a launcher in C when it first runs a kernel. CUDA's libraries come with torch, and the driver's
# from the host.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/* \
    && python -c 'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")'
# Some clusters mount the driver at /usr/local/nvidia. NVIDIA_VISIBLE_DEVICES stays unset, so that a container sees
# only the GPUs that it was given.
ENV PATH=${PATH}:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["worker"]


FROM base-${IMAGE} AS libraries
ARG IMAGE
# Where each worker's torch comes from. Empty is pip's own index, whose torch for Linux is the CUDA build.
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
ARG TORCH_CUDA_INDEX=

# The libraries lie below Tercet's own code, so that a change to the code rebuilds and pushes one small layer.
COPY deploy/docker/install-libraries deploy/docker/pip-install deploy/docker/requirements constraints.txt /opt/tercet/
RUN --mount=type=secret,id=ca-bundle --mount=type=secret,id=pip-conf --mount=type=bind,from=wheels,target=/mnt \
    /opt/tercet/install-libraries "${IMAGE}"


FROM ${LIBRARIES_IMAGE}
ARG IMAGE
COPY --from=package /package/usr/local /usr/local
RUN python -B -c "import tercet_${IMAGE%-*}.main"

# Processes write under /cache and /tmp alone. Pods may share /cache, so Python must not import from ~/.local.
ENV HOME=/cache \
    HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/numba \
    TRITON_CACHE_DIR=/cache/triton \
    PYTHONDONTWRITEBYTECODE=1 \
    PYTHONNOUSERSITE=1 \
    PYTHONUNBUFFERED=1 \
    TERCET_HOST=0.0.0.0
LABEL org.opencontainers.image.title="tercet-${IMAGE}"
USER 10001:10001
EXPOSE 8000
