{{- range include "tercet.workloads" . | fromJsonArray }}
{{- if .autoscaling.enabled }}
{{- $metadata := include "tercet.metadata" (dict "root" $ "name" .name "component" .component "key" .key) }}
---
{{- if ne .component "worker" }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- $metadata | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ .name }}}
  minReplicas: {{ int .autoscaling.minReplicas }}
  maxReplicas: {{ int .autoscaling.maxReplicas }}
  metrics:
    - type: ContainerResource # so that a sidecar does not count
      containerResource:
        name: cpu
        container: {{ .component }}
        target: {type: Utilization, averageUtilization: {{ int .autoscaling.cpuUtilization }}}
  {{- with .autoscaling.behavior }}
  behavior:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- else }}
{{- $series := printf "{%s,model_name=%q}" (include "tercet.series" $) .servedName }}
{{- $queued := printf "sum(vllm:num_requests_waiting%s) + sum(tercet:backlog_sequences%s)" $series $series }}
{{- $running := printf "sum(vllm:num_requests_running%s)" $series }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- $metadata | nindent 2 }}
spec:
  {{- if .group }}
  scaleTargetRef: {apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: {{ .group }}}
  {{- else }}
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ .name }}}
  {{- end }}
  minReplicaCount: {{ int .autoscaling.minReplicas }}
  maxReplicaCount: {{ int .autoscaling.maxReplicas }}
  {{- with .autoscaling.behavior }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        {{- toYaml . | nindent 8 }}
  {{- end }}
  triggers:
    {{- range list (list "queued" $queued .autoscaling.queuedPerWorker) (list "running" $running .autoscaling.runningPerWorker) }}
    - name: {{ index . 0 }}
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $.Values.monitoring.prometheusUrl }}
        query: {{ index . 1 | quote }}
        threshold: {{ index . 2 | quote }}
        ignoreNullValues: "false" # a lost scrape must not read as an idle fleet
        {{- with $.Values.monitoring.prometheusMetadata }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $.Values.monitoring.prometheusAuthenticationRef }}
      authenticationRef:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
