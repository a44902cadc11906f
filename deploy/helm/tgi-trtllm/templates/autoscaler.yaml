{{- with .Values.autoscaling }}
{{- if .enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "tgi-trtllm.metadata" $ | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "tgi-trtllm.name" $ }}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric:
          name: tgi_queue_size
        target:
          type: AverageValue
          averageValue: {{ .targetQueueSize | quote }}
  behavior:
    # An empty queue says that there are enough replicas, not how many are spare.
    scaleDown:
      stabilizationWindowSeconds: {{ .scaleDownDelaySeconds }}
      policies:
        - type: Pods
          value: 1
          periodSeconds: 300
{{- end }}
{{- end }}
