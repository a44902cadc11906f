apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tgi-trtllm.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "tgi-trtllm.selector" . | nindent 6 }}
