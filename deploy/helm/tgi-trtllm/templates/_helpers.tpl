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
