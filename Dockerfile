# Hames alone. Mount a project at /project, or copy one there in an image built from this one.
FROM python:3.11-slim-bookworm AS build
ARG EXTRAS=server,postgres,temporal,s3,providers,otel
WORKDIR /source
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY src src
RUN python -m venv /opt/hames \
    && /opt/hames/bin/pip install --no-cache-dir --constraint requirements.lock ".[${EXTRAS}]"

FROM python:3.11-slim-bookworm
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 hames \
    && install --directory --owner hames /project
COPY --from=build /opt/hames /opt/hames
ENV PATH=/opt/hames/bin:$PATH PYTHONUNBUFFERED=1
USER hames
WORKDIR /project
EXPOSE 8700
ENTRYPOINT ["hames"]
CMD ["serve", "--host", "0.0.0.0"]
