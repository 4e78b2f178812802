# Build from the repository's root: docker build -f deploy/Dockerfile --target cpu -t screener .
FROM python:3.11-slim-bookworm AS build

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/screener/bin:$PATH
WORKDIR /src
COPY constraints.txt .
# pip's default torch for Linux carries the CUDA libraries. An index of other builds, such as
# the much smaller CPU one, can be given here. Its own layer keeps it across code changes.
ARG TORCH_INDEX_URL=""
RUN python -m venv /opt/screener \
    && pip install -c constraints.txt \
        ${TORCH_INDEX_URL:+--no-deps --index-url "$TORCH_INDEX_URL"} torch
COPY . .
RUN pip install -c constraints.txt ".[buckets,mlflow,tensorboard,wandb]"


FROM python:3.11-slim-bookworm AS runtime

# Open to any user id, since the container often has to run as the checkpoints' owner.
RUN useradd --uid 10001 --user-group --no-log-init --home-dir /var/cache/screener screener \
    && install -d -m 1777 /var/lib/screener /var/cache/screener
COPY --from=build /opt/screener /opt/screener
# torch asks for the user's name, which an arbitrary id does not have.
ENV PATH=/opt/screener/bin:$PATH \
    HOME=/var/cache/screener \
    USER=screener \
    SCREENER_DB=/var/lib/screener/screener.duckdb
USER 10001:10001
WORKDIR /var/lib/screener
EXPOSE 9184
ENTRYPOINT ["screener"]
CMD ["watch", "--config", "/etc/screener/screener.yaml"]


FROM runtime AS cuda

# The driver and NVML come from the host, through the NVIDIA container toolkit.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN python -c "import torch; assert torch.version.cuda, 'TORCH_INDEX_URL gave a torch without CUDA'"


FROM runtime AS cpu

ENV CUDA_VISIBLE_DEVICES=""
