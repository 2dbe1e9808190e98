# A CPU head and spot GPU workers on Google Cloud. It has never been launched: see README.md.
# Replace YOUR-PROJECT, twice. It needs a service account named rlplatform-worker.
cluster_name: rlplatform
auth_mode: token  # `ray up` copies your ~/.ray/auth_token to the head, and the head to workers.
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: gcp
  project_id: YOUR-PROJECT
  region: us-central1
  availability_zone: us-central1-a
  cache_stopped_nodes: false  # A stopped machine's disk is still paid for.
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # It runs each job's driver, and training goes to the workers.
    node_config:
      machineType: n2-standard-4
      disks:
        - boot: true
          autoDelete: true
          initializeParams:
            diskSizeGb: 150
            # Ubuntu 24.04 with NVIDIA's driver.
            sourceImage: &image projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2404-nvidia-580
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}  # While there is no worker, only this tells Ray what one has.
    node_config:
      machineType: n1-standard-8
      guestAccelerators:
        - {acceleratorType: nvidia-tesla-t4, acceleratorCount: 1}
      scheduling:
        provisioningModel: SPOT
        instanceTerminationAction: DELETE
        onHostMaintenance: TERMINATE
        automaticRestart: false
      serviceAccounts:  # Ray gives workers no account by itself.
        - email: rlplatform-worker@YOUR-PROJECT.iam.gserviceaccount.com
          scopes: ["https://www.googleapis.com/auth/cloud-platform"]
      disks:
        - boot: true
          autoDelete: true
          initializeParams:
            diskSizeGb: 150
            sourceImage: *image

# Paths on the right are relative to the checkout, where `ray up` has to run.
file_mounts:
  ~/rlplatform-source/rlplatform: rlplatform
  ~/rlplatform-source/clusters/install.sh: clusters/install.sh
  ~/rlplatform-source/constraints.txt: constraints.txt
  ~/rlplatform-source/pyproject.toml: pyproject.toml
  ~/rlplatform-source/README.md: README.md
rsync_exclude: [__pycache__]

setup_commands:
  - >-
    bash ~/rlplatform-source/clusters/install.sh ~/rlplatform-env
    ray==2.61.0 google-api-python-client cryptography
  # Each later command reads ~/.bashrc, and jobs inherit the PATH of `ray start`.
  - >-
    grep -qs rlplatform-env ~/.bashrc ||
    echo "export PATH=\"$HOME/rlplatform-env/bin:\$PATH\"" >>~/.bashrc
head_setup_commands: []
worker_setup_commands: []

# `ray job stop` waits RAY_JOB_STOP_WAIT_TIME_S for a run to save.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    RAY_JOB_STOP_WAIT_TIME_S=120 ray start --head --port=6379 --num-cpus=0
    --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    RAY_JOB_STOP_WAIT_TIME_S=120 ray start --address="$RAY_HEAD_IP:6379"
