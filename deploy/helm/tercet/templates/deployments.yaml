{{- range $w := include "tercet.workloads" . | fromJsonArray }}
{{- $gateway := eq .component "gateway" }}
{{- $scheme := ternary (include "tercet.scheme" $) "http" $gateway | upper }}
{{- $selector := include "tercet.selector" (list $ .component .key) }}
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
      {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tercet.podLabels" (list $ .component .key .podLabels) | nindent 8 }}
      {{- with .podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "tercet.pod" (list $ $w) | nindent 6 }}
      {{- with .topologySpreadConstraints }}
      topologySpreadConstraints:
        {{- range . }}
        {{- $own := dict "labelSelector" (.labelSelector | default (dict "matchLabels" (fromYaml $selector))) }}
        {{- merge $own . | list | toYaml | nindent 8 }}
        {{- end }}
      {{- end }}
      terminationGracePeriodSeconds: {{ int .graceSeconds }}
      containers:
        - name: {{ .component }}
          image: {{ quote .image }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: [tercet]
          args: [{{ .component }}]
          env:
            {{- include "tercet.workloadEnv" (list $ $w) | nindent 12 }}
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
          {{- with .preStopSeconds }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ int . }}}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml (.resources | default dict) | nindent 12 }}
          securityContext:
            {{- toYaml $.Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            {{- if .shmSize }}
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
            {{- with .volumeMounts }}
            {{- toYaml . | nindent 12 }}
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
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
