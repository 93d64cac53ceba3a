# docker compose -f docker/compose.yaml up node0 node1     two nodes train one model
# docker compose -f docker/compose.yaml up jupyter         the tutorial; open the address it prints
# docker compose -f docker/compose.yaml up serve           the export in ./models/current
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
    - --shutdown-timeout=55
    - -m
    - recsys
    - train
    - experiment=demo
  # Time to save a checkpoint. Keep --shutdown-timeout just under it.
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
  serve:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: serve
    environment:
      - RECSYS_SERVE_TOKEN
    # The export's parent, since a mount of the export itself would not see it replaced.
    volumes:
      - ${RECSYS_MODELS:-../models}:/models:ro
    ports:
      - 127.0.0.1:8000:8000
    # Time to finish the requests that were begun.
    stop_grace_period: 30s

volumes:
  work:
