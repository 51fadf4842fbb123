{{- range $w := include "tercet.workloads" . | fromJsonArray }}
{{- if .group }}
{{- $leader := deepCopy . }}
{{- $_ := set $leader "podLabels" (merge (dict "tercet/node" "leader") (.podLabels | default dict)) }}
{{- /* Its own address, since DNS may still have that of the Pod that it replaces. */}}
{{- $_ = set $leader.env "TERCET_MASTER_ADDR" (dict "valueFrom" (dict "fieldRef" (dict "fieldPath" "status.podIP"))) }}
{{- $follower := merge (dict "follower" true "args" (list "--master-addr=$(LWS_LEADER_ADDRESS)")) (deepCopy .) }}
{{- $_ = set $follower "podLabels" (merge (dict "tercet/node" "follower") (.podLabels | default dict)) }}
{{- $index := "metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']" }}
{{- $_ = set $follower.env "TERCET_NODE_RANK" (dict "valueFrom" (dict "fieldRef" (dict "fieldPath" $index))) }}
{{- $_ = set $follower "flags" (omit .flags "port" "http-port" "redis-url") }}
{{- $_ = set $follower "secrets" (pick .secrets "TERCET_GRPC_TOKEN" "HF_TOKEN") }}
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  {{- include "tercet.metadata" (dict "root" $ "name" .group "component" .component "key" .key) | nindent 2 }}
spec:
  {{- if and (hasKey . "replicas") (not .autoscaling.enabled) }}
  replicas: {{ int .replicas }}
  {{- end }}
  startupPolicy: LeaderCreated # the leader is not ready until the others have joined
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration:
      {{- with (.strategy).rollingUpdate }}
      {{- toYaml . | nindent 6 }}
      {{- else }}
      maxSurge: {{ if .stopsFirst }}0{{ else }}25%{{ end }}
      maxUnavailable: {{ if .stopsFirst }}1{{ else }}0{{ end }}
      {{- end }}
  leaderWorkerTemplate:
    size: {{ int .flags.nnodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      {{- include "tercet.podTemplate" (list $ $leader) | nindent 6 }}
    workerTemplate:
      {{- include "tercet.podTemplate" (list $ $follower) | nindent 6 }}
{{- end }}
{{- end }}
