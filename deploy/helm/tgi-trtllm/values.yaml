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

# Routing by each replica's cache, queue and adapters: an InferencePool, its endpoint picker and an
# HTTPRoute. The cluster needs the Gateway API and its Inference Extension.
gateway:
  enabled: false
  # A Gateway that exists already, and its namespace if that is another.
  name: ""
  namespace: ""
  hostnames: []
  # For a whole answer. Make it empty for a gateway that refuses timeouts.
  requestTimeout: 1h
  endpointPicker:
    image: ghcr.io/llm-d/llm-d-router-endpoint-picker:v0.10.0
    args: []
    resources:
      requests:
        cpu: "2"
        memory: 4Gi
    config:
      apiVersion: llm-d.ai/v1alpha1
      kind: EndpointPickerConfig
      plugins:
        - type: prefix-cache-scorer
        - type: queue-scorer
        - type: kv-cache-utilization-scorer
        - type: lora-affinity-scorer
        - type: openai-parser
        - type: anthropic-parser
        - type: passthrough-parser
      requestHandler:
        parsers:
          - pluginRef: openai-parser
          - pluginRef: anthropic-parser
          # Without this, the picker refuses TGI's and Triton's routes.
          - pluginRef: passthrough-parser
      schedulingProfiles:
        - name: default
          plugins:
            - {pluginRef: prefix-cache-scorer, weight: 3}
            - {pluginRef: queue-scorer, weight: 2}
            - {pluginRef: kv-cache-utilization-scorer, weight: 2}
            - {pluginRef: lora-affinity-scorer, weight: 1}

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
