# From the repository's root:  docker build -f deploy/Dockerfile -t ps-trainer:0.2.0 .
# Another base must be Debian or Ubuntu, with `python` 3.11 or newer and a pip that may install packages.
ARG BASE=python:3.11-slim
FROM $BASE
# tini reaps the data commands that a killed worker leaves behind; with -s also where it is not process 1.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home trainer \
    && pip install --no-cache-dir "uv>=0.8" \
    && python -m venv /opt/ps-trainer

ARG EXTRAS="azure gcs hdfs join kafka onnx report s3 serve tensorboard"
# torch's default build brings gigabytes of CUDA libraries. For GPUs, name one: --build-arg TORCH=cu130
ARG TORCH=cpu
# Where PyTorch's index cannot be reached: the URL of a page of wheels, or a folder that the build can read.
ARG TORCH_WHEELS=
WORKDIR /source
# The dependencies have a layer of their own, so that a change to the code rebuilds only a few megabytes.
COPY pyproject.toml constraints.txt ./
RUN if [ -n "$TORCH_WHEELS" ]; then torch="--find-links=$TORCH_WHEELS"; else torch="--torch-backend=$TORCH"; fi \
    && uv pip install --no-cache --compile-bytecode --python /opt/ps-trainer "$torch" \
        --constraint constraints.txt --requirement pyproject.toml $(printf -- '--extra=%s ' $EXTRAS)

COPY . .
ENV PATH=/opt/ps-trainer/bin:$PATH NUMBA_CACHE_DIR=/tmp/numba
RUN pip install --no-cache-dir --no-deps . && rm -rf /source/*
USER 10001
WORKDIR /home/trainer
ENTRYPOINT ["tini", "-s", "--", "ps-trainer"]
CMD ["--help"]
