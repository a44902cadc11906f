{{- with .Values.gateway }}
{{- if .enabled }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "tgi-trtllm.metadata" $ | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tgi-trtllm.selector" $ | nindent 6 }}
  targetPorts:
    - number: 3000
  endpointPickerRef:
    name: {{ include "tgi-trtllm.picker.name" $ }}
    port:
      number: 9002
    # Without the picker, the gateway still balances, though not by the caches.
    failureMode: FailOpen
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "tgi-trtllm.metadata" $ | nindent 2 }}
spec:
  parentRefs:
    - name: {{ required "Set gateway.name to a Gateway that exists" .name | quote }}
      {{- with .namespace }}
      namespace: {{ . | quote }}
      {{- end }}
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - backendRefs:
        - group: inference.networking.k8s.io
          kind: InferencePool
          name: {{ include "tgi-trtllm.name" $ }}
      {{- with .requestTimeout }}
      timeouts:
        request: {{ . | quote }}
      {{- end }}
{{- end }}
{{- end }}
