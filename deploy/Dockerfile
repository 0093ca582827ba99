# From the repository's root:
#   docker build -f deploy/Dockerfile --build-arg EXTRA=tpu -t tokenloom:tpu .
FROM python:3.12-slim

# tpu, cuda or cpu. JAX's wheels bring libtpu and the CUDA libraries, so one base image serves all.
ARG EXTRA=cpu
# xgrammar needs torch, but nothing computes with it, so its CPU build goes in first.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0
# The CPU kernels are compiled at the first start, for the processor that the container finds.
RUN if [ "$EXTRA" = cpu ]; then \
        apt-get update && apt-get install --yes --no-install-recommends g++ \
        && rm -r /var/lib/apt/lists; \
    fi

COPY pyproject.toml README.md LICENSE /source/
COPY engine /source/engine
COPY sampling /source/sampling
COPY server /source/server
COPY tpu_configs /source/tpu_configs
RUN pip install --no-cache-dir "/source[$EXTRA]" \
    && rm -r /source \
    && useradd --uid 1000 --create-home tokenloom \
    && install --directory --owner tokenloom /cache

# Downloaded models and compiled programs both go under this folder.
ENV XDG_CACHE_HOME=/cache
VOLUME /cache
USER 1000
EXPOSE 8000
ENTRYPOINT ["tokenloom"]
CMD ["serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host=0.0.0.0"]
