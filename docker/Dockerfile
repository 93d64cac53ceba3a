# From the repository's root:
#   docker build -f docker/Dockerfile -t recsys:cpu .
#   docker build -f docker/Dockerfile -t recsys:cuda --build-arg BUILD=cuda .
#   docker build -f docker/Dockerfile -t recsys:notebook --target notebook .
#   docker build -f docker/Dockerfile -t recsys:serve --target serve .
# torch's wheels bring CUDA's libraries, so both builds start from the same base.

FROM python:3.11-slim-bookworm AS wheel
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY packaging packaging
COPY configs configs
COPY recsys recsys
RUN python -m pip wheel --no-cache-dir --no-deps --wheel-dir /dist . \
    && python -m pip wheel --no-cache-dir --no-deps --wheel-dir /dist-serving ./packaging/serving

FROM python:3.11-slim-bookworm AS serve
# Such as `[faiss]` for exports that have an approximate index, or `[s3]` for those in a store
ARG EXTRAS=""
ENV PATH=/opt/venv/bin:$PATH \
    ORT_DISABLE_TELEMETRY=1
COPY --from=wheel /dist-serving /opt/dist
RUN python -m venv /opt/venv \
    && /opt/venv/bin/python -m pip install --no-cache-dir "$(ls /opt/dist/*.whl)$EXTRAS" \
    && useradd --create-home --uid 1000 recsys
USER 1000
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
# It does not start without RECSYS_SERVE_TOKEN, or --allow-anonymous after the image's name.
ENTRYPOINT ["recsys", "serve", "--host", "0.0.0.0"]
CMD ["/models/current"]

FROM python:3.11-slim-bookworm AS installed
# cpu or cuda
ARG BUILD=cpu
# For the index of torch's CPU wheels, which makes the CPU image several GB smaller.
ARG PIP_EXTRA_INDEX_URL
ENV PIP_NO_CACHE_DIR=1 \
    PATH=/opt/venv/bin:$PATH \
    RECSYS_CACHE_DIR=/work/.cache \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY packaging /opt/packaging
COPY recsys/versions.py /opt/recsys/versions.py
COPY --from=wheel /dist /opt/dist
# Triton compiles a launcher for each kernel at run time. Debian drops old versions, so no pin.
# hadolint ignore=DL3008
RUN if [ "$BUILD" = cuda ]; then \
        extras=",triton" \
        && apt-get update \
        && apt-get install -y --no-install-recommends gcc libc6-dev \
        && rm -rf /var/lib/apt/lists/*; \
    fi \
    && python -m venv /opt/venv \
    && /opt/packaging/install.sh /opt/venv/bin/python "$BUILD" "$(ls /opt/dist/*.whl)[s3,gcs${extras:-}]" \
    && useradd --create-home --uid 1000 recsys \
    && install -d -o recsys -g recsys /work
WORKDIR /work

FROM installed AS notebook
ARG BUILD=cpu
ARG PIP_EXTRA_INDEX_URL
RUN /opt/packaging/install.sh /opt/venv/bin/python "$BUILD" "$(ls /opt/dist/*.whl)[notebook]"
COPY --chown=recsys:recsys notebooks /work/notebooks
USER 1000
EXPOSE 8888
CMD ["jupyter-lab", "--ip=0.0.0.0", "--no-browser", "notebooks/tutorial.ipynb"]

FROM installed AS runtime
USER 1000
CMD ["recsys", "--help"]
