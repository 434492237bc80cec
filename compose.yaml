# So that `docker compose up` works from here.
name: kernelmill
include:
  - docker/compose.yaml
