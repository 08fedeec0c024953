# The ways in which published Compose files ask for a GPU.
x-service: &service
  image: ${IMAGE}
  command: [sleep, "9999"]
  pull_policy: never
  network_mode: none
  stop_grace_period: 0s
  restart: unless-stopped

services:
  llm:
    <<: *service
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  transcoder:
    <<: *service
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["1"]
              capabilities: [gpu, compute, video]

  media:
    <<: *service
    runtime: nvidia
    environment:
      - NVIDIA_VISIBLE_DEVICES=all
      - NVIDIA_DRIVER_CAPABILITIES=all

  notebook:
    <<: *service
    gpus: all
    environment:
      GPU_SHARED_MEMORY: 2Gi

  speech:
    <<: *service
    environment:
      GPU_SHARED_MEMORY: 3Gi
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  database:
    <<: *service
