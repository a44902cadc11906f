# What `tests/image/run` puts in the place of the Dockerfile's three base images.
ARG DEBIAN_IMAGE

FROM ${DEBIAN_IMAGE} AS debian
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    DEBIAN_FRONTEND=noninteractive PIP_DEFAULT_TIMEOUT=180 \
    PIP_CERT=/etc/machine-certificates.crt SSL_CERT_FILE=/etc/machine-certificates.crt
RUN apt-get update -qq && apt-get install -qq --no-install-recommends python3-pip >/dev/null

FROM debian AS rust
RUN apt-get install -qq --no-install-recommends gcc libc6-dev >/dev/null
ENV PATH=/borrowed/rust/bin:${PATH} CARGO_HOME=/borrowed/cargo CARGO_PROFILE_RELEASE_OPT_LEVEL=0 \
    CARGO_HTTP_CAINFO=/etc/machine-certificates.crt

FROM debian AS torch
RUN site=$(python3 -c 'import site; print(site.getsitepackages()[0])') && mkdir -p "$site" \
    && cd /borrowed/packages \
    && for name in torch torch-* torchgen functorch triton* nvidia* pynvml.py cuda*; do \
        [ ! -e "$name" ] || ln -s "$PWD/$name" "$site"; done

FROM torch AS slim
RUN rm /usr/lib/python3*/EXTERNALLY-MANAGED

FROM torch AS trtllm
RUN apt-get install -qq --no-install-recommends cmake g++ make libopenmpi-dev openmpi-bin python3-dev >/dev/null
# The versions that TensorRT-LLM pins. click is of that time too, so that an upgrade would show.
RUN pip install --quiet --break-system-packages --no-cache-dir transformers==4.57.1 'numpy<2' \
    xgrammar==0.1.32 llguidance==0.7.29 click==8.3.1 pydantic pybind11

# The libraries are in the Python package, and /app/tensorrt_llm/lib is a link to them.
COPY . /opt/stand-in
RUN site=$(python3 -c 'import site; print(site.getsitepackages()[0])') \
    && version=$(cat /opt/stand-in/cmake/trtllm-version.txt) \
    && cmake -S /opt/stand-in/backends/trtllm/stand_in -B /tmp/build \
        -DCMAKE_INSTALL_PREFIX=/app/tensorrt_llm -DPython_EXECUTABLE=/usr/bin/python3 \
    && cmake --build /tmp/build && cmake --install /tmp/build && rm -r /tmp/build \
    && cp -r /opt/stand-in/tests/llmapi/stand_in/tensorrt_llm "$site" \
    && mv /app/tensorrt_llm/lib "$site/tensorrt_llm/libs" \
    && ln -s "$site/tensorrt_llm/libs" /app/tensorrt_llm/lib \
    && echo /app/tensorrt_llm/lib > /etc/ld.so.conf.d/tensorrt_llm.conf && ldconfig \
    && mkdir "$site/tensorrt_llm-$version.dist-info" \
    && printf 'Metadata-Version: 2.1\nName: tensorrt_llm\nVersion: %s\n' "$version" \
        > "$site/tensorrt_llm-$version.dist-info/METADATA" \
    && echo /opt/stand-in > "$site/stand-in.pth" \
    && pip list --format=freeze > /base-packages.txt
WORKDIR /app/tensorrt_llm
ENTRYPOINT ["/bin/false"]
