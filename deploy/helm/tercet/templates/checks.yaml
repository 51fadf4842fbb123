{{- /* Mistakes that span several values, which the schema cannot name clearly. This file makes no object. */}}
{{- with .Values }}
{{- if and .redis.url .secrets.redisUrl.name }}
{{- fail "Set redis.url or secrets.redisUrl.name, and not both." }}
{{- end }}
{{- if regexMatch "//[^/]*:[^/]*@|password=" .redis.url }}
{{- fail "redis.url has a password in it. Put that in secrets.redisPassword, or the whole URL in secrets.redisUrl." }}
{{- end }}
{{- if and (not .gateway.auth) (or .secrets.apiKey.name .secrets.tenants.name) }}
{{- fail "gateway.auth is false, but secrets.apiKey or secrets.tenants names keys. Choose one." }}
{{- end }}
{{- if and .httpRoute.enabled (not .httpRoute.parentRefs) }}
{{- fail "httpRoute.parentRefs must name a Gateway." }}
{{- end }}
{{- if and .ingress.enabled .ingress.tlsSecretName (not .ingress.host) }}
{{- fail "ingress.tlsSecretName needs ingress.host." }}
{{- end }}
{{- $plain := "Keys would travel in plain HTTP. %s, or set allowPlainHttp to true if something else in front ends TLS." }}
{{- if and .ingress.enabled (not .ingress.tlsSecretName) (not .allowPlainHttp) }}
{{- fail (printf $plain "Set ingress.tlsSecretName") }}
{{- end }}
{{- $type := .gateway.service.type }}
{{- $outside := or (eq $type "LoadBalancer") (and (eq $type "NodePort") (not .ingress.enabled) (not .httpRoute.enabled)) }}
{{- if and $outside (eq (include "tercet.scheme" $) "http") (not .allowPlainHttp) }}
{{- fail (printf $plain (print "Give a " $type " gateway the flags ssl-certfile and ssl-keyfile")) }}
{{- end }}
{{- end }}

{{- include "tercet.checkBlocks" . }}

{{- $workloads := include "tercet.workloads" . | fromJsonArray }}
{{- range $w := $workloads }}
{{- $where := ternary "gateway" (print "models." .key "." .component) (eq .component "gateway") }}
{{- if .group }}
{{- if not ($.Capabilities.APIVersions.Has "leaderworkerset.x-k8s.io/v1") }}
{{- fail (print $where " has several nodes, and the cluster has no LeaderWorkerSet. Install its controller (lws.sigs.k8s.io), or give `helm template` --api-versions leaderworkerset.x-k8s.io/v1.") }}
{{- end }}
{{- /* It names StatefulSets after itself and a worker's number, and their names may have 52 characters. */}}
{{- if gt (len .group) 48 }}
{{- fail (printf "%s: the name %s is over 48 characters. Shorten the model's key, or set fullnameOverride." $where .group) }}
{{- end }}
{{- if and .disruptionBudget.enabled (hasSuffix "%" (toString .disruptionBudget.maxUnavailable)) }}
{{- fail (print $where ".disruptionBudget: a percentage would count Pods, each of which stops a whole worker. Give a number.") }}
{{- end }}
{{- if eq (dig "type" "" (.strategy | default dict)) "Recreate" }}
{{- fail (print $where ".strategy: a worker of several nodes takes only RollingUpdate.") }}
{{- end }}
{{- end }}
{{- if .autoscaling.enabled }}
{{- if gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas) }}
{{- fail (print $where ".autoscaling: minReplicas is above maxReplicas.") }}
{{- end }}
{{- if ne .command "worker" }}
{{- if not (or ((.resources).requests).cpu ((.resources).limits).cpu) }}
{{- fail (print $where ".autoscaling needs resources.requests.cpu.") }}
{{- end }}
{{- else if not $.Values.monitoring.prometheusUrl }}
{{- fail (print $where ".autoscaling needs monitoring.prometheusUrl.") }}
{{- else }}
{{- range $workloads }}
{{- if and (eq .component "worker") (ne .key $w.key) (eq .servedName $w.servedName) }}
{{- fail (printf "%s.autoscaling cannot tell its work from that of models.%s, which is served as %s too." $where .key .servedName) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
