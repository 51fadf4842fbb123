{{- range include "tercet.workloads" . | fromJsonArray }}
{{- if .autoscaling.enabled }}
{{- $metadata := include "tercet.metadata" (dict "root" $ "name" .name "component" .component "key" .key) }}
---
{{- if ne .command "worker" }}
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
{{- if .hasRoles }}
{{- /*
Both sums include the prefill workers, and the gauge does not say which of their sequences run and which wait. Taking it
from both errs a little low, and never adds a decode worker for a queue that only prefill workers can shorten.
*/}}
{{- $queued = printf "clamp_min(%s - sum(tercet:prefill_sequences%s), 0)" $queued $series }}
{{- $running = printf "clamp_min(%s - sum(tercet:prefill_sequences%s), 0)" $running $series }}
{{- end }}
{{- $triggers := list (list "queued" $queued .autoscaling.queuedPerWorker) (list "running" $running .autoscaling.runningPerWorker) }}
{{- $config := dict }}
{{- with .autoscaling.behavior }}{{ $_ := set $config "behavior" . }}{{ end }}
{{- if eq .component "prefill" }}
{{- $triggers = list (list "tokens" (printf "sum(tercet:prefill_tokens%s)" $series) (int .autoscaling.tokensPerWorker)) }}
{{- /* With KEDA's own prefix, the longest name would be over 63 characters. */}}
{{- $_ := set $config "name" .name }}
{{- end }}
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
  {{- with $config }}
  advanced:
    horizontalPodAutoscalerConfig:
      {{- toYaml . | nindent 6 }}
  {{- end }}
  triggers:
    {{- range $triggers }}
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
