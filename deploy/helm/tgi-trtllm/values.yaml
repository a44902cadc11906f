image:
  # Build the repository's Dockerfile, push the image, and name it here.
  repository: tgi-trtllm
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  # A Hub id, an s3:// prefix, or a folder mounted through extraVolumes.
  id: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: ""
  tokenizerName: ""

# More flags for `tgi-trtllm serve`, such as ["--max-total-tokens", "8192"].
args: []
env: []

# Secrets that exist already. Neither is used while its name is empty.
apiKey:
  secretName: ""
  secretKey: api-key
hubToken:
  secretName: ""
  secretKey: token

# Ignored while autoscaling is on.
replicas: 1
# For each replica. More than one turns on tensor parallelism; 0 runs on the CPU.
gpus: 1
resources:
  requests:
    cpu: "4"
    memory: 16Gi
# NCCL and MPI talk through /dev/shm. What they use counts as the pod's memory.
sharedMemory: 16Gi

# Downloads and built engines, mounted at /data. Without a claim, each new pod fetches them anew.
cache:
  existingClaim: ""
  persistent: false
  size: 200Gi
  storageClassName: ""
  # A rolling update runs two pods at once, perhaps on two nodes.
  accessMode: ReadWriteMany

# How long downloading, building an engine and loading may take.
startupSeconds: 3600
shutdown:
  # Time for proxies to stop sending new requests, before SIGTERM.
  delaySeconds: 5
  # Time for running requests to finish, after it.
  graceSeconds: 90

# A new pod is ready before an old one stops, which needs GPUs for one more replica.
strategy:
  type: RollingUpdate
  rollingUpdate:
    maxSurge: 1
    maxUnavailable: 0

service:
  type: ClusterIP
  port: 80
  annotations: {}

# Needs tgi_queue_size in the custom metrics API, which prometheus-adapter provides.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # Waiting sequences for each replica.
  targetQueueSize: 8
  scaleDownDelaySeconds: 600

# For the Prometheus Operator. Pods carry prometheus.io annotations either way.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}

podAnnotations: {}
podSecurityContext: {}
securityContext:
  allowPrivilegeEscalation: false
serviceAccountName: ""
runtimeClassName: ""
nodeSelector: {}
affinity: {}
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
extraVolumes: []
extraVolumeMounts: []
