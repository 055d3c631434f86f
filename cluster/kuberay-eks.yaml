# A run on EKS: the head on an on-demand node, and Policy and Learner on spot g5 nodes. See docs/guides/clusters.md.
# Fill in the image and the bucket. `kubectl delete -f cluster/kuberay-eks.yaml` removes the job; the nodes stay.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rollmesh
spec:
  entrypoint: rollmesh train run.dir=s3://your-bucket/runs/maze engine.name=vllm cluster.placement=apart
  # For a dead driver or head. Each retry gets a new Ray cluster, and resumes from the bucket.
  backoffLimit: 5
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  # Were the submitter lost with a spot node, that would count as a failed try.
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      nodeSelector: {eks.amazonaws.com/capacityType: ON_DEMAND}
      containers:
        - name: submitter
          image: your-account/rollmesh:0.1.0
          resources:
            requests: {cpu: 200m, memory: 512Mi}
            limits: {cpu: "1", memory: 1Gi}
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}   # Ray starts no cluster without a token, and this has the operator make one
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2   # the one that tells a plan the cluster's maximum
      idleTimeoutSeconds: 600
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          # The driver, the environments and the run's working copy are here. Only this pod needs the bucket.
          serviceAccountName: rollmesh
          nodeSelector: {eks.amazonaws.com/capacityType: ON_DEMAND}
          containers:
            - name: head
              image: your-account/rollmesh:0.1.0
              env:
                - {name: ROLLMESH_CACHE_DIR, value: /scratch}
              resources:
                requests: {cpu: "6", memory: 48Gi, ephemeral-storage: 300Gi}
                limits: {cpu: "6", memory: 48Gi}
              volumeMounts:
                - {name: scratch, mountPath: /scratch}
          volumes:
            - name: scratch
              emptyDir: {}
    workerGroupSpecs:
      - groupName: spot-g5
        # The job is submitted once these two are up, so its plan never meets a cluster without GPUs.
        replicas: 2
        minReplicas: 2
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            nodeSelector: {eks.amazonaws.com/capacityType: SPOT}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: your-account/rollmesh:0.1.0
                resources:
                  requests: {cpu: "7", memory: 26Gi, nvidia.com/gpu: 1}
                  limits: {cpu: "7", memory: 26Gi, nvidia.com/gpu: 1}
