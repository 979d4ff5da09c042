# Four nodes, two on MLX and two on torch, in one job:
#   MLXCLUSTER_TOKEN=$(openssl rand -hex 16) docker compose -f scripts/examples/docker/compose.yaml up
x-node: &node
  build:
    context: ../../..
    dockerfile: scripts/examples/docker/Dockerfile
  command: [run, /opt/mlxcluster/scripts/examples/train_mixed.py]
  init: true

x-job: &job
  WORLD_SIZE: "4"
  MASTER_ADDR: node0
  MASTER_PORT: "29500"
  MLXCLUSTER_TOKEN: ${MLXCLUSTER_TOKEN:?set it to some random text}

services:
  node0:
    <<: *node
    environment: { <<: *job, RANK: "0", MLXCLUSTER_BACKEND: mlx }
  node1:
    <<: *node
    environment: { <<: *job, RANK: "1", MLXCLUSTER_BACKEND: torch }
  node2:
    <<: *node
    environment: { <<: *job, RANK: "2", MLXCLUSTER_BACKEND: mlx }
  node3:
    <<: *node
    environment: { <<: *job, RANK: "3", MLXCLUSTER_BACKEND: torch }
