{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $extra := "" }}
{{- range $policy.extraPorts }}{{ $extra = printf "%s, {port: %d}" $extra (int .) }}{{ end }}
{{- $scrapers := $policy.scrapers | default (list (dict "namespaceSelector" dict)) }}
{{- $gateway := include "tercet.workloads" . | fromJsonArray | first }}
{{- $pods := dict }}
{{- range list "gateway" "render" "worker" "redis" "test" }}
{{- $_ := set $pods . (dict "podSelector" (dict "matchLabels" (include "tercet.selector" (list $ . "") | fromYaml))) }}
{{- end }}
{{- $components := list "gateway" "render" "worker" }}
{{- if eq (include "tercet.redis" .) "bundled" }}{{ $components = append $components "redis" }}{{ end }}
{{- range $component := $components }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tercet.metadata" (dict "root" $ "name" (print (include "tercet.fullname" $) "-" .) "component" .) | nindent 2 }}
spec:
  {{- get $pods . | toYaml | nindent 2 }}
  policyTypes: [Ingress{{ if or $policy.restrictEgress (eq . "redis") }}, Egress{{ end }}]
  ingress:
    {{- if eq . "gateway" }}
    - ports: [{port: 8000}{{ $extra }}]
      {{- with $policy.clients }}
      from:
        {{- concat . $policy.scrapers (list $pods.test) | toYaml | nindent 8 }}
      {{- end }}
    {{- with get $gateway.flags "metrics-port" }}
    - ports: [{port: {{ int . }}}{{ $extra }}]
      from:
        {{- toYaml $scrapers | nindent 8 }}
    {{- end }}
    {{- else if eq . "redis" }}
    - ports: [{port: 6379}{{ $extra }}]
      from:
        {{- list $pods.gateway $pods.worker | toYaml | nindent 8 }}
    {{- else }}
    - ports: [{port: 9000}{{ $extra }}]
      from:
        {{- list $pods.gateway | toYaml | nindent 8 }}
    - ports: [{port: 8000}{{ $extra }}]
      from:
        {{- toYaml $scrapers | nindent 8 }}
    {{- end }}
    {{- with $policy.ingress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- if and $policy.restrictEgress (ne . "redis") }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- if eq . "gateway" }}
    - ports: [{port: 9000}{{ $extra }}]
      to:
        {{- list $pods.render $pods.worker | toYaml | nindent 8 }}
    {{- end }}
    {{- if and (ne . "render") (has "redis" $components) }}
    - ports: [{port: 6379}{{ $extra }}]
      to:
        {{- list $pods.redis | toYaml | nindent 8 }}
    {{- end }}
    {{- with $policy.egress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range include "tercet.workloads" . | fromJsonArray }}
{{- if .group }}
{{- $nodes := dict "podSelector" (dict "matchLabels" (include "tercet.selector" (list $ "worker" .key) | fromYaml)) }}
---
{{- /* On every port, since ranks listen on those that the system picks. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tercet.metadata" (dict "root" $ "name" .group "component" "worker" "key" .key) | nindent 2 }}
spec:
  {{- toYaml $nodes | nindent 2 }}
  policyTypes: [Ingress{{ if $policy.restrictEgress }}, Egress{{ end }}]
  ingress:
    - from:
        {{- list $nodes | toYaml | nindent 8 }}
  {{- if $policy.restrictEgress }}
  egress:
    - to:
        {{- list $nodes | toYaml | nindent 8 }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
