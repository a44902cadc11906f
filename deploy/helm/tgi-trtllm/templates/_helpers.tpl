{{- define "tgi-trtllm.name" -}}
{{- if contains .Chart.Name .Release.Name -}}
{{- .Release.Name | trunc 63 | trimSuffix "-" -}}
{{- else -}}
{{- printf "%s-%s" .Release.Name .Chart.Name | trunc 63 | trimSuffix "-" -}}
{{- end -}}
{{- end -}}

{{- /* YAML's numbers are floats, and toJson writes large ones without an exponent. */ -}}
{{- define "tgi-trtllm.text" -}}
{{- kindIs "string" . | ternary . (toJson .) -}}
{{- end -}}

{{- define "tgi-trtllm.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "tgi-trtllm.labels" -}}
{{ include "tgi-trtllm.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "tgi-trtllm.metadata" -}}
name: {{ include "tgi-trtllm.name" . }}
labels:
  {{- include "tgi-trtllm.labels" . | nindent 2 }}
{{- end -}}

{{- define "tgi-trtllm.picker.name" -}}
{{- include "tgi-trtllm.name" . | trunc 56 | trimSuffix "-" -}}-picker
{{- end -}}

{{- /* Another name than the server's, or the pool and the service would take it for a replica. */ -}}
{{- define "tgi-trtllm.picker.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}-picker
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "tgi-trtllm.picker.metadata" -}}
name: {{ include "tgi-trtllm.picker.name" . }}
labels:
  {{- include "tgi-trtllm.picker.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}
