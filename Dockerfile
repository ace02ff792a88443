FROM python:3.11-slim AS build
RUN python -m venv /opt/kvferry
ENV PATH=/opt/kvferry/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY constraints.txt .
# PyPI's torch for Linux brings gigabytes of CUDA.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --constraint constraints.txt --index-url "$TORCH_INDEX" --no-deps torch
COPY . .
RUN pip install --constraint constraints.txt .

FROM python:3.11-slim
COPY --from=build /opt/kvferry /opt/kvferry
RUN useradd --uid 1000 --create-home kvferry && install -d -o kvferry /cache
USER 1000
# /cache holds downloaded models and compiled kernels.
ENV PATH=/opt/kvferry/bin:$PATH XDG_CACHE_HOME=/cache KVFERRY_HOST=0.0.0.0
EXPOSE 8000 50051
HEALTHCHECK --interval=5s --start-period=10m CMD ["python", "-c", \
    "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health', timeout=4)"]
ENTRYPOINT ["kvferry"]
CMD ["serve", "HuggingFaceTB/SmolLM2-135M-Instruct"]
