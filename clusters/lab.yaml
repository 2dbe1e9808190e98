# A lab's own Linux machines, reached by SSH. It has never been launched: see README.md.
# Replace the addresses, the user and the key. Ray finds each worker's CPUs and GPUs itself.
cluster_name: rlplatform
auth_mode: token  # `ray up` copies your ~/.ray/auth_token to the head, and the head to workers.

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: YOUR-USER
  ssh_private_key: ~/.ssh/rlplatform  # It is copied to the head, so make one for this alone.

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
    ray==2.61.0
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
    RAY_JOB_STOP_WAIT_TIME_S=120 ray start --head --port=6379 --num-cpus=0 --num-gpus=0
    --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    RAY_JOB_STOP_WAIT_TIME_S=120 ray start --address="$RAY_HEAD_IP:6379"
