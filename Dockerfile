# Two images: `server` (the default) for the API and workers, and `sniffer`.
FROM python:3.15-slim AS base
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 UV_NO_CACHE=1 \
    UV_PROJECT_ENVIRONMENT=/opt/venv PATH=/opt/venv/bin:$PATH
RUN pip install --only-binary :all: uv \
    && useradd --uid 10001 --user-group --create-home --home-dir /data probetrack

FROM base AS sniffer
RUN apt-get update \
    && apt-get install --yes --no-install-recommends iw \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=target=/source uv venv /opt/venv \
    && uv export --project /source --frozen --no-dev --no-emit-project --no-hashes --quiet --output-file /tmp/constraints.txt \
    && uv pip install --python /opt/venv --compile-bytecode --constraint /tmp/constraints.txt /source/sniffer
ENV HOME=/data PROBETRACK_SNIFFER_DIR=/data
# Docker gives capabilities only to root, so setpriv hands these two on as it changes user.
ENTRYPOINT ["setpriv", "--reuid=10001", "--regid=10001", "--clear-groups", \
    "--inh-caps=+net_raw,+net_admin", "--ambient-caps=+net_raw,+net_admin", "probetrack-sniffer"]
CMD ["run"]

FROM base AS server
RUN --mount=target=/source uv sync --project /source --frozen --no-build --no-dev --no-editable \
    && install --directory --owner probetrack --group probetrack /cache
ENV PROBETRACK_DATA_DIR=/data XDG_CACHE_HOME=/cache XDG_STATE_HOME=/tmp
USER 10001:10001
WORKDIR /data
EXPOSE 8000
ENTRYPOINT ["probetrack"]
CMD ["serve", "--host", "0.0.0.0"]
