{{- if .Values.monitoring.alerts.enabled }}
{{- $name := include "tercet.fullname" . }}
{{- $series := include "tercet.series" . }}
{{- $labels := printf "namespace: %q, release: %q" .Release.Namespace .Release.Name }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "tercet.metadata" (dict "root" . "name" $name "labels" .Values.monitoring.alerts.labels) | nindent 2 }}
spec:
  groups:
    - name: {{ $name }}
      rules:
        - alert: TercetGatewayDown
          expr: |-
            absent(up{ {{- $series -}} } == 1)
          for: 5m
          labels: {severity: critical, {{ $labels }}}
          annotations:
            summary: No gateway can be scraped.
            description: Check the gateway's Pods, and that the NetworkPolicy lets Prometheus in.
        {{- range include "tercet.servedNames" . | fromJsonArray }}
        {{- $model := printf "{%s,model_name=%q}" $series . }}
        - alert: TercetModelDown
          expr: |-
            absent(tercet:workers{{ $model }} > 0 and tercet:renders{{ $model }} > 0)
              and on () up{ {{- $series -}} } == 1
          for: 5m
          labels: {severity: critical, model_name: {{ quote . }}, {{ $labels }}}
          annotations:
            summary: "{{ `{{ $labels.model_name }}` }} has no worker or no render service."
            description: Its requests are refused. Check for Pods that are Pending, still loading or restarting.
        {{- end }}
        - alert: TercetErrors
          expr: |-
            sum(rate(tercet:http_responses_total{ {{- $series }},status=~"5..",status!="501"}[5m]))
              / sum(rate(tercet:http_responses_total{ {{- $series -}} }[5m])) > 0.05
          for: 10m
          labels: {severity: critical, {{ $labels }}}
          annotations:
            summary: "{{ `{{ $value | humanizePercentage }}` }} of requests fail."
            description: A 503 is a full queue or a model that is down. For a 500, read the gateway's log.
        - alert: TercetQueueFull
          expr: |-
            sum by (model_name) (rate(vllm:admission_rejections_total{ {{- $series -}} }[5m])) > 0
          for: 10m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: "{{ `{{ $labels.model_name }}` }} keeps refusing requests because its queue is full."
            description: Add workers, or lower the tenants' limits.
        - alert: TercetSlowFirstToken
          expr: |-
            histogram_quantile(0.95, sum by (model_name, le) (rate(vllm:time_to_first_token_seconds_bucket{ {{- $series -}} }[5m])))
              > {{ .Values.monitoring.alerts.firstTokenSeconds }}
          for: 10m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: "One in 20 requests to {{ `{{ $labels.model_name }}` }} waits over {{ `{{ $value | humanizeDuration }}` }} for its first token."
            description: Add workers if work is queued.
        - alert: TercetWorkersFailing
          expr: |-
            sum by (model_name) (rate(tercet:failovers_total{ {{- $series -}} }[10m])) > 0
          for: 30m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: "Requests to {{ `{{ $labels.model_name }}` }} keep losing their worker."
            description: They resume on another. Look for workers that are killed for memory, or are stuck.
        - alert: TercetVersionsMixed
          expr: |-
            max by (model_name) (tercet:standby_workers{ {{- $series -}} }) > 0
          for: 30m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: "Workers of {{ `{{ $labels.model_name }}` }} stand idle, since others have different weights."
            description: Finish the rollout, or roll it back. Pin the model with the flag revision.
        {{- if .Values.secrets.tenants.name }}
        - alert: TercetTenantsFileStale
          expr: |-
            max(tercet:tenants_file_stale{ {{- $series -}} }) > 0
          for: 1m
          labels: {severity: critical, {{ $labels }}}
          annotations:
            summary: The tenants file has a mistake or cannot be read, so not all of it is in force.
            description: The gateway's log names the mistake. Keys that have left the file do not work.
        {{- end }}
        {{- if include "tercet.redis" . }}
        - alert: TercetRedisDown
          expr: |-
            min(tercet:redis_up{ {{- $series -}} }) == 0
          for: 5m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: A gateway cannot reach Redis.
            description: It applies its share of each limit alone, or with redis-fail-closed refuses requests.
        {{- end }}
{{- end }}
