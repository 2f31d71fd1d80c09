# earlyfill-slim, for standing in front of an engine. It writes nothing, so it can run read-only.
FROM node:22-bookworm-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv
WORKDIR /source
COPY . .
RUN python3 -m venv /tools && /tools/bin/pip wheel --no-deps --wheel-dir /wheels ./slim

FROM python:3.11-slim-bookworm
RUN --mount=from=build,source=/wheels,target=/wheels pip install --no-cache-dir /wheels/*.whl redis uvloop
USER 65534:65534
ENV EARLYFILL_HOST=0.0.0.0 EARLYFILL_API=true
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]
ENTRYPOINT ["earlyfill"]
CMD ["serve"]
