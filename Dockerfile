# The server, installed from its wheel. See docs/deploy.md.
#   docker build -t tailrace .                             For the CPU
#   docker build -t tailrace --build-arg EXTRA=cuda13 .    Or cuda12, for drivers from 550 to below 580
#   docker run -p 127.0.0.1:8080:8080 -v tailrace:/cache --stop-timeout 45 tailrace    With --gpus all for CUDA

# Both stages are on one Debian release, since the wheel needs its builder's glibc.
FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-pip
WORKDIR /src
COPY . .
RUN .ci/wheel

FROM python:3.13-slim-bookworm
ARG EXTRA=
RUN --mount=from=build,source=/src/target/dist,target=/dist \
    pip install --no-cache-dir "$(ls /dist/*.whl)${EXTRA:+[$EXTRA]}" \
    && useradd --uid 10001 --create-home --home-dir /cache tailrace
USER 10001
# Models and compiled kernels are kept in /cache.
ENV HOME=/cache XDG_CACHE_HOME=/cache MLX_PTX_CACHE_DIR=/cache/mlx \
    TAILRACE_HOST=0.0.0.0 TAILRACE_PORT=8080 NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /cache
EXPOSE 8080
# The first start downloads the model.
HEALTHCHECK --start-period=30m CMD ["python", "-c", "import http.client, os; \
c = http.client.HTTPConnection('127.0.0.1', os.environ['TAILRACE_PORT']); \
c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["tailrace"]
CMD ["serve"]
