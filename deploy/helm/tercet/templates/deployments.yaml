{{- range $w := include "tercet.workloads" . | fromJsonArray }}
{{- if not .group }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tercet.metadata" (dict "root" $ "name" .name "component" .component "key" .key) | nindent 2 }}
spec:
  {{- if and (hasKey . "replicas") (not .autoscaling.enabled) }}
  replicas: {{ int .replicas }}
  {{- end }}
  minReadySeconds: {{ int .minReadySeconds }}
  {{- /* Ten minutes are for finding a node and pulling the image. */}}
  progressDeadlineSeconds: {{ add .graceSeconds (.readySeconds | default .startupSeconds) .minReadySeconds 600 }}
  strategy:
    {{- if .strategy }}
    {{- toYaml .strategy | nindent 4 }}
    {{- else }}
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ if .stopsFirst }}0{{ else }}25%{{ end }}
      maxUnavailable: {{ if .stopsFirst }}1{{ else }}0{{ end }}
    {{- end }}
  selector:
    matchLabels:
      {{- include "tercet.selector" (list $ .component .key) | nindent 6 }}
  template:
    {{- include "tercet.podTemplate" (list $ $w) | nindent 4 }}
{{- end }}
{{- end }}
