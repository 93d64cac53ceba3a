# docker compose -f docker/compose.yaml up node0 node1     two nodes train one model
# docker compose -f docker/compose.yaml up jupyter         the tutorial; open the address it prints
name: recsys

x-node: &node
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: runtime
  # The run folder and the prepared data must be on storage that all nodes share.
  volumes:
    - work:/work
  command:
    - torchrun
    - --nnodes=2
    - --nproc-per-node=1
    - --master-addr=node0
    - --master-port=29500
    - -m
    - recsys
    - train
    - experiment=demo
  # Time to save a checkpoint.
  stop_grace_period: 1m

services:
  node0:
    <<: *node
    environment:
      PET_NODE_RANK: "0"
  node1:
    <<: *node
    environment:
      PET_NODE_RANK: "1"
  jupyter:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: notebook
    ports:
      - 127.0.0.1:8888:8888

volumes:
  work:
