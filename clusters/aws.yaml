# A CPU head and spot GPU workers on AWS. It has never been launched: see README.md.
# It needs two instance profiles, rlplatform-head and rlplatform-worker.
cluster_name: rlplatform
auth_mode: token  # `ray up` copies your ~/.ray/auth_token to the head, and the head to workers.
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false  # A stopped machine's disk is still paid for.
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # It runs each job's driver, and training goes to the workers.
    node_config:
      InstanceType: m6i.xlarge
      # Ubuntu 24.04 with NVIDIA's driver.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: rlplatform-head}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3, DeleteOnTermination: true}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}  # Keep these in step with the instance type.
    node_config:
      InstanceType: g5.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      IamInstanceProfile: {Name: rlplatform-worker}  # Ray gives workers no role by itself.
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3, DeleteOnTermination: true}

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
    ray==2.61.0 boto3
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
