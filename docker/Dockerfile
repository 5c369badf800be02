# docker build --file docker/Dockerfile --target cpu  --tag omnigrpo:cpu  .
# docker build --file docker/Dockerfile --target cuda --tag omnigrpo:cuda .

# Any Debian or Ubuntu image that has Python 3.12, or whose apt does. CUDA comes with the locked wheels.
ARG BASE_IMAGE=docker.io/library/python:3.12-slim-bookworm

FROM ${BASE_IMAGE} AS system
USER root
# Triton compiles its launchers at run time; NCCL reaches InfiniBand through ibverbs; KubeRay probes with wget.
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ ibverbs-providers libnuma1 librdmacm1 wget \
        $(command -v python3.12 >/dev/null || echo python3.12-dev python3.12-venv) \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --non-unique --uid 1000 --home-dir /tmp --no-create-home omnigrpo \
 && install --directory --owner 1000 --group 1000 /var/lib/omnigrpo
COPY docker/tools.txt /opt/omnigrpo/
RUN python3.12 -m venv /opt/tools \
 && /opt/tools/bin/pip install --no-cache-dir --require-hashes --requirement /opt/omnigrpo/tools.txt \
 && python3.12 -m venv --without-pip /opt/omnigrpo/venv
ENV PATH=/opt/omnigrpo/venv/bin:$PATH:/opt/tools/bin \
    VIRTUAL_ENV=/opt/omnigrpo/venv \
    UV_CACHE_DIR=/var/cache/uv \
    UV_COMPILE_BYTECODE=1 \
    UV_LINK_MODE=copy \
    UV_SYSTEM_CERTS=1

# The lock as lists of hashes. A large layer is built again only when its own list changes.
FROM system AS lists
WORKDIR /source
COPY pyproject.toml uv.lock ./
RUN list="uv export --quiet --frozen --no-default-groups --no-emit-project --no-header --no-annotate --group stack" \
 && $list --output-file shared.txt \
 && $list --group cpu --output-file cpu.txt \
 && $list --extra cuda --output-file cuda.txt \
 && awk '/^[a-z]/ { wanted = /^(torch|triton|nvidia-[a-z0-9-]*)==/ } wanted' cpu.txt > torch.txt

FROM system AS wheel
WORKDIR /source
COPY . .
RUN hatchling build --target wheel

FROM system AS torch
COPY --from=lists /source/torch.txt /opt/omnigrpo/
RUN --mount=type=cache,target=/var/cache/uv \
    uv pip install --no-deps --require-hashes --requirement /opt/omnigrpo/torch.txt

FROM torch AS shared
COPY --from=lists /source/shared.txt /opt/omnigrpo/
RUN --mount=type=cache,target=/var/cache/uv \
    uv pip install --no-deps --require-hashes --requirement /opt/omnigrpo/shared.txt

FROM shared AS cuda
COPY --from=lists /source/cuda.txt /opt/omnigrpo/
RUN --mount=type=cache,target=/var/cache/uv \
    uv pip install --no-deps --require-hashes --requirement /opt/omnigrpo/cuda.txt
COPY --from=wheel /source/dist /opt/omnigrpo/dist
RUN uv pip install --no-cache --no-deps /opt/omnigrpo/dist/*.whl
ARG OMNIGRPO_COMMIT
ENV HOME=/tmp USER=omnigrpo OMNIGRPO_HOME=/var/lib/omnigrpo OMNIGRPO_COMMIT=$OMNIGRPO_COMMIT
# FlashInfer would compile its sampler with nvcc, which the image lacks.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility VLLM_USE_FLASHINFER_SAMPLER=0
USER 1000:1000
CMD ["omnigrpo", "--help"]

FROM shared AS cpu
COPY --from=lists /source/cpu.txt /opt/omnigrpo/
RUN --mount=type=cache,target=/var/cache/uv \
    uv pip install --no-deps --require-hashes --requirement /opt/omnigrpo/cpu.txt
COPY --from=wheel /source/dist /opt/omnigrpo/dist
RUN uv pip install --no-cache --no-deps /opt/omnigrpo/dist/*.whl
ARG OMNIGRPO_COMMIT
ENV HOME=/tmp USER=omnigrpo OMNIGRPO_HOME=/var/lib/omnigrpo OMNIGRPO_COMMIT=$OMNIGRPO_COMMIT
USER 1000:1000
CMD ["omnigrpo", "--help"]
