{{- if .Values.monitoring.serviceMonitors.enabled }}
{{- $values := .Values.monitoring.serviceMonitors }}
{{- range include "tercet.components" . | fromJsonArray }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- $name := print (include "tercet.fullname" $) "-" . }}
  {{- include "tercet.metadata" (dict "root" $ "name" $name "component" . "labels" $values.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tercet.selector" (list $ . "") | nindent 6 }}
  {{- if eq . "gateway" }}
  jobLabel: tercet/job
  {{- end }}
  endpoints:
    - port: {{ eq . "gateway" | ternary "metrics" "http" }}
      path: /metrics
      interval: {{ $values.interval }}
{{- end }}
{{- end }}
