# The maze on a kind cluster without GPUs: a head and one worker. See docs/guides/clusters.md.
# `kubectl delete -f cluster/kuberay-kind.yaml` removes the job, and the volume with its results.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rollmesh-runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rollmesh
spec:
  entrypoint: rollmesh train run.dir=/runs/maze
  # For a dead driver or head. Each retry gets a new Ray cluster, and resumes from the volume.
  backoffLimit: 5
  # The pods stay, so that the results can be copied from the head.
  shutdownAfterJobFinishes: false
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}   # Ray starts no cluster without a token, and this has the operator make one
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: head
              image: rollmesh:0.1.0
              imagePullPolicy: IfNotPresent
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {cpu: "2", memory: 10Gi}
              # Only the driver writes the run folder, so workers need no volume.
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: rollmesh-runs}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: rollmesh:0.1.0
                imagePullPolicy: IfNotPresent
                resources:
                  requests: {cpu: "1", memory: 4Gi}
                  limits: {cpu: "2", memory: 8Gi}
