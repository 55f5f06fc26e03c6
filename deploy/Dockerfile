# From the repository's root:  docker build -f deploy/Dockerfile -t ps-trainer:0.1.0 .
FROM python:3.11-slim AS build
# torch's default build brings gigabytes of CUDA libraries. For GPUs, name one: --build-arg TORCH=cu130
ARG TORCH=cpu
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY ps_trainer ps_trainer
COPY server server
COPY worker worker
COPY passes passes
RUN pip install --no-cache-dir "uv>=0.8" \
    && python -m venv /opt/ps-trainer \
    && uv pip install --no-cache --compile-bytecode --python /opt/ps-trainer \
        --torch-backend "$TORCH" --constraint constraints.txt ".[s3,serve]"

FROM python:3.11-slim
# tini reaps the data commands that a killed worker leaves behind.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home trainer
COPY --from=build /opt/ps-trainer /opt/ps-trainer
ENV PATH=/opt/ps-trainer/bin:$PATH NUMBA_CACHE_DIR=/tmp/numba
USER 10001
WORKDIR /home/trainer
ENTRYPOINT ["tini", "--", "ps-trainer"]
CMD ["--help"]
