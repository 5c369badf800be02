# Prefect, Postgres, MLflow, an S3 server and Ray on one Linux machine: see docs/clusters.md#the-compose-stack.
# All use the machine's network and listen on 127.0.0.1 only, so the addresses are the same inside and out.
name: omnigrpo

x-service: &service
  network_mode: host
  restart: unless-stopped
  security_opt: [no-new-privileges]

x-ours: &ours
  <<: *service
  image: ${OMNIGRPO_IMAGE:-omnigrpo:cpu}
  pull_policy: never # the public image of that name would be a stranger's
  entrypoint: [bash, /usr/local/bin/after-ports]
  volumes:
    - ./after-ports:/usr/local/bin/after-ports:ro,z
    - home:/var/lib/omnigrpo

x-quiet: &quiet
  DO_NOT_TRACK: "1"
  MLFLOW_DISABLE_TELEMETRY: "true"
  PREFECT_SERVER_ANALYTICS_ENABLED: "false"

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: omnigrpo
  AWS_SECRET_ACCESS_KEY: ${STACK_S3_SECRET:?run docker/make-env first}

x-s3-client: &s3-client
  <<: *s3-keys
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  AWS_ENDPOINT_URL: http://127.0.0.1:8333

x-jobs: &jobs
  <<: [*quiet, *s3-client]
  HF_HOME: /var/lib/omnigrpo/huggingface
  HF_TOKEN: ${HF_TOKEN:-}
  OMNIGRPO_JUDGE_API_KEY: ${OMNIGRPO_JUDGE_API_KEY:-}
  RAY_AUTH_TOKEN: ${STACK_RAY_TOKEN:?run docker/make-env first}

services:
  postgres:
    <<: *service
    image: ${POSTGRES_IMAGE:-docker.io/library/postgres:17}
    command: [postgres, -c, listen_addresses=127.0.0.1]
    environment:
      PGPORT: "15432"
      POSTGRES_USER: omnigrpo
      POSTGRES_PASSWORD: ${STACK_POSTGRES_PASSWORD:?run docker/make-env first}
      POSTGRES_INITDB_ARGS: --auth-host=scram-sha-256 # else it trusts all of loopback
    volumes:
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro,z
      - postgres:/var/lib/postgresql/data

  s3:
    <<: *service
    image: ${S3_IMAGE:-docker.io/chrislusf/seaweedfs:4.18}
    entrypoint: [weed]
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.port=8333 -s3.port.iceberg=0
      -master.volumeSizeLimitMB=1024 -volume.max=0 -master.telemetry=false
    environment: *s3-keys
    volumes: [s3:/data]

  prefect:
    <<: *ours
    depends_on: [postgres]
    command: 15432 -- prefect server start --host=127.0.0.1 --port=4200
    environment:
      <<: *quiet
      PGPASSWORD: ${STACK_POSTGRES_PASSWORD}
      PREFECT_SERVER_API_AUTH_STRING: omnigrpo:${STACK_PREFECT_PASSWORD:?run docker/make-env first}
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://omnigrpo@127.0.0.1:15432/prefect
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /tmp/ui

  mlflow:
    <<: *ours
    depends_on: [postgres, s3]
    command: >-
      15432 8333 -- mlflow server --host=127.0.0.1 --port=5000 --workers=1
      --backend-store-uri=postgresql://omnigrpo@127.0.0.1:15432/mlflow
      --artifacts-destination=s3://omnigrpo/mlflow
    environment:
      <<: [*quiet, *s3-client]
      MLFLOW_MODEL_CATALOG_URI: ""
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      PGPASSWORD: ${STACK_POSTGRES_PASSWORD}

  bucket:
    <<: *ours
    restart: on-failure
    depends_on: [s3]
    command:
      - "8333"
      - --
      - python
      - -c
      - |
        import contextlib, boto3
        s3 = boto3.client("s3")
        with contextlib.suppress(s3.exceptions.BucketAlreadyExists, s3.exceptions.BucketAlreadyOwnedByYou):
            s3.create_bucket(Bucket="omnigrpo")
    environment: *s3-client

  ray:
    <<: *ours
    command: -- python -m omnigrpo.infra.ray_node --host=127.0.0.1 --jobs-port=8265
    environment: *jobs
    pids_limit: -1
    shm_size: ${STACK_SHARED_MEMORY:-64g} # a limit, not a reservation

  worker:
    <<: *ours
    depends_on: [prefect, mlflow, bucket, ray]
    command: >-
      4200 5000 8265 -- bash -c 'omnigrpo deploy --pool=omnigrpo &&
      exec python -P -m omnigrpo.infra.worker --pool=omnigrpo'
    stop_grace_period: 90s # for its runs to stop their jobs
    environment:
      <<: *jobs
      MLFLOW_TRACKING_URI: http://127.0.0.1:5000
      PREFECT_API_AUTH_STRING: omnigrpo:${STACK_PREFECT_PASSWORD}
      PREFECT_API_URL: http://127.0.0.1:4200/api
      RAY_ADDRESS: http://127.0.0.1:8265

volumes:
  home:
  postgres:
  s3:
