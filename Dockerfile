# NVIDIA's tritonserver image, the plain -py3 flavour, release 26.04 or later:
#   docker build --build-arg TRITON_IMAGE=<that image> --tag dllm-triton .
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:26.10-py3
FROM ${TRITON_IMAGE}

# NVIDIA's image points this at a folder with its own numpy, which would beat our environment's.
ENV PYTHONPATH=""
ARG EXTRAS=sglang
COPY pyproject.toml README.md LICENSE /opt/dllm-triton/
COPY backend/dllm_backend /opt/dllm-triton/backend/dllm_backend
COPY client /opt/dllm-triton/client
COPY model_repository /opt/dllm-triton/model_repository
COPY deploy/image /opt/dllm-triton/image
RUN /opt/dllm-triton/image/install.sh /opt/dllm-triton /opt/venv "${EXTRAS}" \
    && install --directory --owner=1000 --group=1000 /cache

# Kernel caches go under HOME, so that the volume spares a restart their compilation too.
ENV PATH=/opt/venv/bin:${PATH} \
    HOME=/cache \
    HF_HOME=/cache/huggingface \
    DLLM_MODEL=JetLM/SDAR-8B-Chat
USER 1000:1000
VOLUME /cache
EXPOSE 8000 8001 8002 8080
HEALTHCHECK --interval=15s --start-period=30m CMD ["/opt/dllm-triton/image/health.sh"]
ENTRYPOINT ["/opt/dllm-triton/image/entrypoint.sh"]
