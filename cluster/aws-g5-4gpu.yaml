# A Ray cluster on AWS: an on-demand head, and one spot worker with four A10Gs. See docs/guides/clusters.md.
# It runs waa_4gpu or waa_grpo, whose workers exchange the whole model in every pass, and so must share a host.
# Fill in the image and the AMI. `ray up` on this file starts it, and `ray down` ends it.
cluster_name: rollmesh-4gpu
max_workers: 1
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c
  cache_stopped_nodes: false   # else `ray down` only stops the head, and its disk is still billed

auth:
  ssh_user: ubuntu

docker:
  image: your-account/rollmesh:0.1.0
  container_name: rollmesh
  run_options:
    - --ulimit nofile=65536:65536

head_node_type: head
available_node_types:
  # The driver, the environments and the run's working copy are here, so it is no spot instance.
  head:
    resources: {CPU: 8}
    node_config:
      InstanceType: r6i.2xlarge
      ImageId: &ami ami-your-deep-learning-base-image
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 500, VolumeType: gp3, Throughput: 750, DeleteOnTermination: true}   # MB/s, for checkpoints
  # A plan is checked against max_workers of these, so a run may be submitted while none is up.
  spot-g5:
    min_workers: 0
    max_workers: 1
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g5.12xlarge
      ImageId: *ami
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, DeleteOnTermination: true}

# A job that starts with `sh /tmp/resubmit.sh` is run again if its driver dies. Run `ray up` from the clone's root.
file_mounts: {/tmp/resubmit.sh: cluster/resubmit.sh}

# The image has everything. Left out, these would be Ray's own, which install packages.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# The dashboard runs any job that it is sent, so it stays on loopback: `ray dashboard` tunnels to it.
head_start_ray_commands:
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
