# One run as a RayJob, for KubeRay 1.6 or later. It has never been applied: see README.md.
# Replace YOUR-REGISTRY, where the image of clusters/Dockerfile is, and YOUR-BUCKET.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rlplatform
spec:
  entrypoint: >-
    rlplatform run tdmpc-pendulum name=first device=auto storage=s3://YOUR-BUCKET/runs
  backoffLimit: 3  # Each retry has a new cluster, and continues the run from its checkpoint.
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # The operator makes the token, and keeps it in a Secret.
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      serviceType: ClusterIP  # The dashboard is reached only from inside, or by port-forward.
      rayStartParams:
        num-cpus: "0"  # It runs the job's driver, and training goes to the workers.
        disable-usage-stats: "true"
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: ray
              image: &image YOUR-REGISTRY/rlplatform:ray-2.61.0
              imagePullPolicy: Always
              env: &env
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "120"}  # for a run to save
              envFrom: &credentials
                - secretRef: {name: rlplatform-storage, optional: true}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: *image
                imagePullPolicy: Always
                env: *env
                envFrom: *credentials
                resources:
                  requests: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
