{{/*
The template of a workload's Pods. Takes (list $ WORKLOAD). A `follower` is a node of a worker other than its first: it
has no ports and no probes, since the first one fails when it does.
*/}}
{{- define "tercet.podTemplate" -}}
{{- $root := index . 0 }}
{{- with $w := index . 1 }}
{{- $gateway := eq .component "gateway" }}
{{- $scheme := ternary (include "tercet.scheme" $root) "http" $gateway | upper }}
{{- $selector := include "tercet.selector" (list $root .component .key) -}}
metadata:
  labels:
    {{- include "tercet.podLabels" (list $root .component .key .podLabels) | nindent 4 }}
  {{- with .podAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- include "tercet.pod" (list $root $w) | nindent 2 }}
  {{- with .topologySpreadConstraints }}
  topologySpreadConstraints:
    {{- range . }}
    {{- $own := dict "labelSelector" (.labelSelector | default (dict "matchLabels" (fromYaml $selector))) }}
    {{- merge $own . | list | toYaml | nindent 4 }}
    {{- end }}
  {{- end }}
  terminationGracePeriodSeconds: {{ int .graceSeconds }}
  containers:
    - name: {{ .component }}
      image: {{ quote .image }}
      imagePullPolicy: {{ $root.Values.image.pullPolicy }}
      command: [tercet]
      args: {{ prepend (.args | default list) .command | toJson }}
      env:
        {{- include "tercet.workloadEnv" (list $root $w) | nindent 8 }}
      {{- if not .follower }}
      ports:
        - {name: http, containerPort: 8000}
        {{- if not $gateway }}
        - {name: grpc, containerPort: 9000}
        {{- else if get .flags "metrics-port" }}
        - {name: metrics, containerPort: {{ get .flags "metrics-port" | int }}}
        {{- end }}
      {{- /* A gateway is healthy only with a model, and a restart would not bring it one. */}}
      startupProbe:
        httpGet: {path: {{ ternary "/live" "/health" $gateway }}, port: http, scheme: {{ $scheme }}}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: {{ divf .startupSeconds 2 | ceil | int }}
      readinessProbe:
        httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
        periodSeconds: 5
        timeoutSeconds: 4
        failureThreshold: 3
      livenessProbe:
        httpGet: {path: /live, port: http, scheme: {{ $scheme }}}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      {{- end }}
      {{- with .preStopSeconds }}
      lifecycle:
        preStop:
          sleep: {seconds: {{ int . }}}
      {{- end }}
      terminationMessagePolicy: FallbackToLogsOnError
      resources:
        {{- toYaml (.resources | default dict) | nindent 8 }}
      securityContext:
        {{- toYaml $root.Values.securityContext | nindent 8 }}
      volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: tmp, mountPath: /tmp}
        {{- if .shmSize }}
        - {name: shm, mountPath: /dev/shm}
        {{- end }}
        {{- with .volumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    - name: cache
      {{- with (.cache).claimName }}
      persistentVolumeClaim: {claimName: {{ quote . }}}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - name: tmp
      emptyDir: {}
    {{- with .shmSize }}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ quote . }}}
    {{- end }}
    {{- with .volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
{{- end }}
