# From the repository's root:  docker build -f deploy/Dockerfile -t ps-trainer .
FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY ps_trainer ps_trainer
COPY server server
COPY worker worker
COPY passes passes
RUN python -m venv /opt/ps-trainer \
    && /opt/ps-trainer/bin/pip install --no-cache-dir --constraint constraints.txt ".[s3,serve]"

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
