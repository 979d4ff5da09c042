# Build from the repository's root. Both backends, on the CPU.
FROM python:3.12-slim

RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libopenblas0-pthread \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir torch --index-url https://download.pytorch.org/whl/cpu
COPY . /opt/mlxcluster
RUN pip install --no-cache-dir "/opt/mlxcluster[mlx,torch]" && useradd --create-home node

USER node
WORKDIR /home/node
ENTRYPOINT ["mlxcluster"]
CMD ["doctor"]
