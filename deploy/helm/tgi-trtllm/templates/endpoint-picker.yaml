{{- if .Values.gateway.enabled }}
{{- $name := include "tgi-trtllm.picker.name" . }}
{{- $picker := .Values.gateway.endpointPicker }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tgi-trtllm.picker.metadata" . | nindent 2 }}
spec:
  # It remembers which replica saw which prefix, and two would each remember half.
  replicas: 1
  selector:
    matchLabels:
      {{- include "tgi-trtllm.picker.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tgi-trtllm.picker.selector" . | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      # Answers pass through it, so it gives them as long as a replica does.
      terminationGracePeriodSeconds: {{ add .Values.shutdown.graceSeconds 10 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      containers:
        - name: picker
          image: {{ $picker.image | quote }}
          args:
            - --pool-name={{ include "tgi-trtllm.name" . }}
            - --pool-namespace={{ .Release.Namespace }}
            - --grpc-port=9002
            - --grpc-health-port=9003
            - --drain-timeout={{ .Values.shutdown.graceSeconds }}s
            - --zap-encoder=json
            - --tracing=false
            - --enable-pprof=false
            # Checking the callers of its metrics would need a ClusterRole.
            - --metrics-endpoint-auth=false
            - {{ printf "--config-text=%s" (toJson $picker.config) | quote }}
            {{- range $picker.args }}
            - {{ include "tgi-trtllm.text" . | quote }}
            {{- end }}
          ports:
            - name: grpc
              containerPort: 9002
            - name: health
              containerPort: 9003
            - name: metrics
              containerPort: 9090
          readinessProbe:
            grpc:
              port: 9003
              service: inference-extension
            periodSeconds: 2
          livenessProbe:
            grpc:
              port: 9003
              service: inference-extension
            initialDelaySeconds: 10
          resources: {{ toJson $picker.resources }}
          securityContext:
            allowPrivilegeEscalation: false
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tgi-trtllm.picker.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "tgi-trtllm.picker.selector" . | nindent 4 }}
  ports:
    - name: grpc
      port: 9002
      appProtocol: kubernetes.io/h2c
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "tgi-trtllm.picker.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "tgi-trtllm.picker.metadata" . | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: [get, list, watch]
  # It watches these whenever the cluster defines them.
  - apiGroups: [inference.networking.x-k8s.io, llm-d.ai]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "tgi-trtllm.picker.metadata" . | nindent 2 }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ .Release.Namespace | quote }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}
{{- end }}
