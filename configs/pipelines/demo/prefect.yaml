# Deploys the flow to an existing Prefect server or to Prefect Cloud, on any work pool:
#   prefect --no-prompt deploy --name default --pool POOL
# If the workers have the pipeline file at another path, add --param config=PATH.
name: tunegate

build:
- tunegate.flows.deployment.read_pipeline:  # reads the schedule from this folder's tunegate.yaml
    id: pipeline

pull: []  # nothing to pull: the flow is part of tunegate, which the workers have installed

deployments:
- name: default
  entrypoint: tunegate.flows.train_and_serve.train_and_serve
  parameters:
    config: "{{ pipeline.config }}"
  schedules:
  - cron: "{{ pipeline.cron }}"
    timezone: "{{ pipeline.timezone }}"
    active: "{{ pipeline.active }}"
  concurrency_limit: {limit: 1, collision_strategy: ENQUEUE}
  work_pool:
    name: tunegate
