{{- $gpus := int .Values.gpus }}
{{- $shutdown := .Values.shutdown }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tgi-trtllm.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  strategy:
    type: {{ .Values.strategy.type }}
    {{- if eq .Values.strategy.type "RollingUpdate" }}
    rollingUpdate:
      {{- toYaml .Values.strategy.rollingUpdate | nindent 6 }}
    {{- end }}
  selector:
    matchLabels:
      {{- include "tgi-trtllm.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tgi-trtllm.labels" . | nindent 8 }}
      annotations:
        {{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" "9000" }}
        {{- mergeOverwrite $scrape (.Values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      # Every flag is also a variable, and a service's name could set one by accident.
      enableServiceLinks: false
      # The server leaves within 10 s of its grace period.
      terminationGracePeriodSeconds: {{ add $shutdown.delaySeconds $shutdown.graceSeconds 10 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- with .Values.podSecurityContext }}
      securityContext: {{ toJson . }}
      {{- end }}
      {{- range $key, $value := pick .Values "serviceAccountName" "runtimeClassName" "nodeSelector" "affinity" "tolerations" }}
      {{- if $value }}
      {{ $key }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      containers:
        - name: server
          image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | include "tgi-trtllm.text") | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - {{ printf "--model-id=%s" (required "Set model.id" .Values.model.id) | quote }}
            {{- with .Values.model.revision }}
            - {{ printf "--revision=%s" (include "tgi-trtllm.text" .) | quote }}
            {{- end }}
            {{- with .Values.model.tokenizerName }}
            - {{ printf "--tokenizer-name=%s" . | quote }}
            {{- end }}
            {{- if gt $gpus 1 }}
            - --num-shard={{ $gpus }}
            {{- else if eq $gpus 0 }}
            - --device=cpu
            {{- end }}
            - --hostname=0.0.0.0
            - --port=3000
            - --prometheus-port=9000
            - --graceful-termination-timeout={{ $shutdown.graceSeconds }}
            - --json-output
            {{- range .Values.args }}
            - {{ include "tgi-trtllm.text" . | quote }}
            {{- end }}
          env:
            - name: HF_HOME
              value: /data
            {{- range $variable, $secret := dict "API_KEY" .Values.apiKey "HF_TOKEN" .Values.hubToken }}
            {{- if $secret.secretName }}
            - name: {{ $variable }}
              valueFrom:
                secretKeyRef:
                  name: {{ $secret.secretName }}
                  key: {{ $secret.secretKey }}
            {{- end }}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: 3000
            - name: metrics
              containerPort: 9000
          startupProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: {{ div (add .Values.startupSeconds 4) 5 }}
          readinessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet:
              path: /health/live
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ $shutdown.delaySeconds | quote }}]
          {{- $resources := deepCopy (.Values.resources | default dict) }}
          {{- if $gpus }}
          {{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $gpus)) }}
          {{- end }}
          resources:
            {{- toYaml $resources | nindent 12 }}
          {{- with .Values.securityContext }}
          securityContext: {{ toJson . }}
          {{- end }}
          volumeMounts:
            - name: cache
              mountPath: /data
            - name: shared-memory
              mountPath: /dev/shm
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: cache
          {{- if or .Values.cache.existingClaim .Values.cache.persistent }}
          persistentVolumeClaim:
            claimName: {{ .Values.cache.existingClaim | default (include "tgi-trtllm.name" .) }}
          {{- else }}
          emptyDir:
            sizeLimit: {{ .Values.cache.size }}
          {{- end }}
        - name: shared-memory
          emptyDir:
            medium: Memory
            sizeLimit: {{ .Values.sharedMemory }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
