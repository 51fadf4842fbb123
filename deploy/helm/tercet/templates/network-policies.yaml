{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $extra := "" }}
{{- range $policy.extraPorts }}{{ $extra = printf "%s, {port: %d}" $extra (int .) }}{{ end }}
{{- $scrapers := $policy.scrapers | default (list (dict "namespaceSelector" dict)) }}
{{- $workloads := include "tercet.workloads" . | fromJsonArray }}
{{- $gateway := first $workloads }}
{{- $pods := dict }}
{{- range list "gateway" "render" "worker" "prefill" "redis" "test" }}
{{- $_ := set $pods . (dict "podSelector" (dict "matchLabels" (include "tercet.selector" (list $ . "") | fromYaml))) }}
{{- end }}
{{- $components := include "tercet.components" . | fromJsonArray }}
{{- $workers := has "prefill" $components | ternary (list $pods.worker $pods.prefill) (list $pods.worker) }}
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
        {{- prepend $workers $pods.gateway | toYaml | nindent 8 }}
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
        {{- prepend $workers $pods.render | toYaml | nindent 8 }}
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
{{- range $w := $workloads }}
{{- if and (eq .command "worker") (or .group (ne (get .flags "kv-transfer") "off")) }}
{{- $own := dict "podSelector" (dict "matchLabels" (include "tercet.selector" (list $ .component .key) | fromYaml)) }}
{{- /* The ranks of several nodes, and NIXL, listen on ports that the system picks. */}}
{{- $anyPort := .group }}
{{- $peers := list $own }}
{{- range $workloads }}
{{- /* Entries of `models` that are served under one name are one model to the gateways. */}}
{{- if and (eq .command "worker") (eq .servedName $w.servedName) (not .group) (not $w.group) }}
{{- $peer := dict "podSelector" (dict "matchLabels" (include "tercet.selector" (list $ .component .key) | fromYaml)) }}
{{- $peers = append $peers $peer | uniq }}
{{- $transfer := dig "kv-transfer" "auto" .flags }}
{{- $anyPort = or $anyPort (eq $transfer "nixl") (and .hasRoles (eq $transfer "auto")) }}
{{- end }}
{{- end }}
{{- $rule := ternary (printf "ports: [{port: 9000}%s]" $extra | fromYaml) dict (not $anyPort) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- $name := .group | default (print .name "-peers") }}
  {{- include "tercet.metadata" (dict "root" $ "name" $name "component" .component "key" .key) | nindent 2 }}
spec:
  {{- toYaml $own | nindent 2 }}
  policyTypes: [Ingress{{ if $policy.restrictEgress }}, Egress{{ end }}]
  ingress:
    {{- merge (dict "from" $peers) $rule | list | toYaml | nindent 4 }}
  {{- if $policy.restrictEgress }}
  egress:
    {{- merge (dict "to" $peers) $rule | list | toYaml | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
