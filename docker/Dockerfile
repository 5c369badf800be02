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

# DeepEP and HybridEP, for train.dispatcher. BASE_IMAGE must have CUDA 13.0's toolkit: see docs/clusters.md#dispatchers.
FROM shared AS deepep
RUN test -x /usr/local/cuda/bin/nvcc || { echo "DeepEP needs a BASE_IMAGE that has nvcc." >&2; exit 1; }
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends git libibverbs-dev ninja-build
# On the hybrid-ep branch, which has both.
ARG DEEPEP_COMMIT=f725d29699f5bda9ba789456bb9579af69844685
WORKDIR /source
RUN git init --quiet \
 && git fetch --depth 1 https://github.com/deepseek-ai/DeepEP.git $DEEPEP_COMMIT \
 && git checkout --quiet FETCH_HEAD
ARG CUDA_ARCH=9.0
# NVSHMEM's headers look for libcu++ where it was before CUDA 13.
RUN CUDA_HOME=/usr/local/cuda CPATH=/usr/local/cuda/include/cccl LIBRARY_PATH=/usr/local/cuda/lib64/stubs \
    TORCH_CUDA_ARCH_LIST=$CUDA_ARCH HYBRID_EP_MULTINODE=0 \
    uv build --wheel --no-build-isolation --python $VIRTUAL_ENV/bin/python --out-dir /dist

FROM cuda AS cuda-deepep
USER root
RUN --mount=from=deepep,source=/dist,target=/dist uv pip install --no-cache --no-deps /dist/*.whl
# HybridEP compiles its kernels as a job starts.
ENV CUDA_HOME=/usr/local/cuda
USER 1000:1000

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
