#   docker build -t tgi-trtllm .                          every backend, on NVIDIA's image
#   docker build -t tgi-trtllm:slim --target slim .       the embedded engine alone

# The tag is the release in cmake/trtllm-version.txt: engines are built and served by one library.
ARG TRTLLM_IMAGE=nvcr.io/nvidia/tensorrt-llm/release:1.2.1
ARG SLIM_IMAGE=python:3.12-slim-bookworm
# Its glibc may be no newer than that of the two above.
ARG RUST_IMAGE=rust:1-bookworm


FROM ${RUST_IMAGE} AS wheel
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv \
    && python3 -m venv /opt/maturin \
    && /opt/maturin/bin/pip install --no-cache-dir 'maturin>=1.9.4,<2'
WORKDIR /src
COPY Cargo.toml Cargo.lock pyproject.toml README.md LICENSE ./
COPY backends backends
COPY cmake cmake
COPY router router
COPY python python
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    /opt/maturin/bin/maturin build --release --locked --compatibility linux --out /wheel


FROM ${SLIM_IMAGE} AS slim
# Triton compiles a small C launcher for each kernel, at run time.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=type=bind,from=wheel,source=/wheel,target=/tmp/wheel \
    python3 -m pip install --no-cache-dir /tmp/wheel/*.whl
COPY docker/bin/ /usr/local/bin/

# Some Kubernetes clusters mount the driver in /usr/local/nvidia.
ENV PATH=${PATH}:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV HF_HOME=/data TRITON_CACHE_DIR=/data/triton PORT=3000 TGI_TRTLLM_DEFAULT_HOSTNAME=0.0.0.0
EXPOSE 3000
HEALTHCHECK --start-period=30m CMD ["tgi-trtllm-health-check"]
ENTRYPOINT ["text-generation-launcher"]


FROM ${TRTLLM_IMAGE} AS trtllm
# NVIDIA's image sets this only in its shells' start-up file.
ENV LD_LIBRARY_PATH=/usr/local/tensorrt/lib${LD_LIBRARY_PATH:+:${LD_LIBRARY_PATH}}

# The adapter links the prebuilt libraries. Only the driver may be missing until a container runs.
RUN --mount=type=bind,source=backends/trtllm,target=/tmp/src/backends/trtllm \
    --mount=type=bind,source=cmake,target=/tmp/src/cmake \
    cmake -S /tmp/src/backends/trtllm -B /tmp/adapter \
    && cmake --build /tmp/adapter --parallel \
    && cmake --install /tmp/adapter \
    && rm -r /tmp/adapter \
    && ldd /usr/local/lib/libtgi_trtllm_adapter.so > /tmp/libraries \
    && ! grep -v -e libcuda.so -e libnvidia-ml.so /tmp/libraries | grep 'not found' \
    && rm /tmp/libraries

# libtensorrt_llm.so links this image's PyTorch, so no package may move. The last four are for the
# conformance suite.
RUN --mount=type=bind,from=wheel,source=/wheel,target=/tmp/wheel \
    python3 -m pip list --format=freeze > /tmp/constraints.txt \
    && PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir \
        --constraint /tmp/constraints.txt "$(echo /tmp/wheel/*.whl)[s3]" \
        jsonschema psutil pytest pytest-timeout \
    && rm /tmp/constraints.txt \
    && python3 -c 'from tgi_trtllm._trt_engines.release import require_pinned_release as r; r()'
COPY pyproject.toml /opt/tgi-trtllm/
COPY tests /opt/tgi-trtllm/tests
COPY docker/bin/ /usr/local/bin/

# TGI's TensorRT-LLM image starts ./text-generation-launcher from here.
WORKDIR /usr/local/tgi/bin
RUN ln -s /usr/local/bin/text-generation-launcher .

# FlashInfer compiles kernels for minutes, and would keep them under $HOME.
ENV FLASHINFER_WORKSPACE_BASE=/data
ENV HF_HOME=/data TRITON_CACHE_DIR=/data/triton PORT=3000 TGI_TRTLLM_DEFAULT_HOSTNAME=0.0.0.0
EXPOSE 3000
HEALTHCHECK --start-period=30m CMD ["tgi-trtllm-health-check"]
ENTRYPOINT ["text-generation-launcher"]
