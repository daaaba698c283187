# From the checkout: docker build -f deploy/Dockerfile -t hindsight-router:0.3.0.dev0 .
FROM python:3.11-slim

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY router /src/router
COPY topologies /src/topologies
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src \
    && rm -r /src \
    && useradd --system --uid 10001 --no-create-home router \
    && install -d -o router -m 700 /var/lib/router

# Compiled kernels suit one kind of processor, so they are kept with the state, not in the image.
ENV NUMBA_CACHE_DIR=/var/lib/router/kernels
USER 10001
VOLUME /var/lib/router
EXPOSE 9477
HEALTHCHECK --start-period=90s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9477/healthz', timeout=10)"]
ENTRYPOINT ["router"]
CMD ["--help"]
