# From the root of a clone:  docker build --file deploy/Dockerfile --tag fastlb .
ARG PYTHON=3.11

# The full image has the C compiler that the hot path needs.
FROM python:${PYTHON} AS build
ARG EXTRAS=kubernetes,redis,trace,grpc
WORKDIR /src
COPY pyproject.toml setup.py README.md ./
COPY fastlb fastlb
COPY engine_launch engine_launch
RUN python -m venv /opt/fastlb && /opt/fastlb/bin/pip install --no-cache-dir ".[${EXTRAS}]"

FROM python:${PYTHON}-slim
COPY --from=build /opt/fastlb /opt/fastlb
# The root file system may be read-only, and gRPC workers need a tokenizer, which the router downloads.
ENV PATH=/opt/fastlb/bin:$PATH HF_HOME=/tmp/huggingface
USER 65534:65534
# An install that cannot compile goes on without, and the router would be slower for it.
RUN python -c "from fastlb import compiled; assert compiled.is_active(), 'the hot path is not compiled'"
EXPOSE 30000 29000
# These two flags come first, so that a container's own arguments add to them or override them.
ENTRYPOINT ["fastlb", "--host=0.0.0.0", "--prometheus-host=0.0.0.0"]
