{{/*
The values, resolved. A workload is a Deployment or a LeaderWorkerSet: its service's section of the values, with a
model's overrides merged in, and these added:

  name, component   of its objects. Prefill workers are a component of their own, so no selector picks both roles
  command           gateway, render or worker
  hasRoles          whether its model has prefill workers
  key, servedName   of its model
  weight, versionOf for a version of a model: its weight, and the names that point at it
  flags, env        all that its process gets, but for secrets
  group             for a worker of several nodes, the name of its LeaderWorkerSet
  mostReplicas      for workers, the count that they may reach
  graceSeconds      longer than preStop and the drain together
*/}}

{{- define "tercet.workloads" -}}
{{- $fullname := include "tercet.fullname" . }}
{{- $models := dict }}
{{- range $key, $model := .Values.models }}
{{- if $model }}{{ $_ := set $models $key $model }}{{ end }}
{{- end }}
{{- $models = $models | default (dict "default" (dict "model" "HuggingFaceTB/SmolLM2-360M-Instruct")) }}

{{- $common := dict "flags" (dict "host" "0.0.0.0") "env" dict }}
{{- $common = include "tercet.overlay" (list $common (pick .Values "flags" "env")) | fromJson }}
{{- $workloads := list }}
{{- $addresses := dict "render" list "worker" list }}
{{- $slowest := 0 }}
{{- $expected := list }}
{{- range $key, $model := $models }}
{{- $hasRoles := dig "enabled" $.Values.prefill.enabled ($model.prefill | default dict) }}
{{- range $component := ternary (list "render" "worker" "prefill") (list "render" "worker") $hasRoles }}
{{- $command := eq $component "render" | ternary "render" "worker" }}
{{- $layers := list $common (get $.Values $command) (pick $model "flags") (get $model $command) }}
{{- if eq $component "prefill" }}{{ $layers = concat $layers (list $.Values.prefill $model.prefill) }}{{ end }}
{{- $w := dict "flags" (dict "model" $model.model "port" 9000 "http-port" 8000) }}
{{- range $layers }}
{{- $w = include "tercet.overlay" (list $w (. | default dict)) | fromJson }}
{{- end }}
{{- range list "volumes" "volumeMounts" }}
{{- $_ := set $w . (concat (get $w . | default list) (get $model . | default list)) }}
{{- end }}
{{- $names := get $w.flags "served-model-name" | default (list $model.model) }}
{{- if kindIs "string" $names }}{{ $names = regexSplit "\\s*,\\s*" (trim $names) -1 | compact }}{{ end }}
{{- $public := $names }}
{{- if not (kindIs "invalid" $model.weight) }}
{{- $public = prepend (rest $names) (regexReplaceAll "(.)@[\\w.-]+$" (first $names) "${1}") }}
{{- $_ := merge $w (dict "versionOf" $public) }}
{{- $_ = set $w "weight" (float64 $model.weight) }}
{{- end }}
{{- $expected = concat $expected $public | uniq }}
{{- $_ := merge $w (dict "name" (print $fullname "-" $key "-" $component) "component" $component "key" $key) }}
{{- $_ = merge $w (dict "command" $command "servedName" (first $names) "hasRoles" $hasRoles) }}
{{- /* Gateways learn of NAME@VERSION from the fleet file alone, so that none restarts as a canary comes and goes. */}}
{{- if eq (first $public) (first $names) }}
{{- $_ = set $addresses $command (append (get $addresses $command) (print $w.name ":9000")) }}
{{- else }}
{{- /* So a version that is removed must serve on until that file has reached them, and its render for longer. */}}
{{- $_ = set $w "preStopSeconds" (max $w.preStopSeconds (eq $command "render" | ternary 125 120)) }}
{{- end }}
{{- $slowest = max $slowest $w.startupSeconds }}
{{- $workloads = append $workloads $w }}
{{- end }}
{{- end }}

{{- $gateway := include "tercet.overlay" (list $common .Values.gateway) | fromJson }}
{{- $_ := merge $gateway (dict "name" (print $fullname "-gateway") "component" "gateway" "command" "gateway") }}
{{- $_ = merge $gateway.flags (dict "port" 8000) }}
{{- if $addresses.render }}
{{- $_ = merge $gateway.flags (dict "render" (join "," $addresses.render) "workers" (join "," $addresses.worker)) }}
{{- end }}
{{- $_ = set $gateway.flags "expected-models" $expected }}
{{- /* A gateway is ready only once a model is. */}}
{{- $_ = set $gateway "readySeconds" (max $slowest $gateway.startupSeconds) }}

{{- $workloads = prepend $workloads $gateway }}
{{- range $w := $workloads }}
{{- $_ = set $w "root" $ }}
{{- include (print "tercet.resolve." $w.command) $w }}
{{- if not (hasKey $w.flags "shutdown-timeout") }}{{ $_ = set $w.flags "shutdown-timeout" 30 }}{{ end }}
{{- $drain := addf (get $w.flags "shutdown-timeout") (get $w.flags "shutdown-delay" | default 0) | ceil }}
{{- $_ = set $w "graceSeconds" (add $w.preStopSeconds $drain 15) }}
{{- $_ = unset $w "root" }}
{{- end }}
{{- toJson $workloads }}
{{- end }}

{{/*
Takes (list BASE TOP). As between values files, maps merge, null removes, and anything else replaces. A flag or a
variable is replaced whole, so that a null in hf-overrides stays one.
*/}}
{{- define "tercet.overlay" -}}
{{- $merged := deepCopy (index . 0) }}
{{- $whole := eq (len .) 3 }}
{{- range $key, $value := index . 1 }}
{{- if kindIs "invalid" $value }}
{{- $_ := unset $merged $key }}
{{- else if and (kindIs "map" $value) (not $whole) }}
{{- $below := ternary (get $merged $key) dict (kindIs "map" (get $merged $key)) }}
{{- $arguments := ternary (list $below $value "whole") (list $below $value) (has $key (list "flags" "env")) }}
{{- $_ := set $merged $key (include "tercet.overlay" $arguments | fromJson) }}
{{- else }}
{{- $_ := set $merged $key $value }}
{{- end }}
{{- end }}
{{- toJson $merged }}
{{- end }}

{{/* Each of these takes a workload, and adds what is special to its service. */}}

{{- define "tercet.resolve.gateway" -}}
{{- $values := .root.Values }}
{{- $_ := set . "image" (.image | default (include "tercet.image" (list .root "gateway"))) }}
{{- $_ = set . "secrets" (dict "TERCET_GRPC_TOKEN" "grpcToken" "TERCET_API_KEY" "apiKey") }}
{{- include "tercet.resolve.redis" . }}
{{- if not .auth }}{{ $_ = set .flags "allow-unauthenticated" true }}{{ end }}
{{- if $values.monitoring.serviceMonitors.enabled }}{{ $_ = merge .flags (dict "metrics-port" 9090) }}{{ end }}
{{- if and (or $values.ingress.enabled $values.httpRoute.enabled) (not (hasKey .flags "sse-keep-alive-interval")) }}
{{- /* Proxies drop a stream that is silent for a minute, as one is while it waits in the queue. */}}
{{- $_ = set .flags "sse-keep-alive-interval" 15 }}
{{- end }}
{{- $fleet := dict "name" "fleet" "configMap" (dict "name" (print (include "tercet.fullname" .root) "-fleet")) }}
{{- $_ = set . "volumes" (append (.volumes | default list) $fleet) }}
{{- $fleet = dict "name" "fleet" "mountPath" "/etc/tercet/fleet" "readOnly" true }}
{{- $_ = set . "volumeMounts" (append (.volumeMounts | default list) $fleet) }}
{{- $_ = set .flags "fleet-file" "/etc/tercet/fleet/fleet.yaml" }}
{{- if $values.secrets.tenants.name }}
{{- $secret := dict "secretName" $values.secrets.tenants.name "defaultMode" 0440 }}
{{- $_ = set $secret "items" (list (dict "key" $values.secrets.tenants.key "path" "tenants.yaml")) }}
{{- $_ = set . "volumes" (append .volumes (dict "name" "tenants" "secret" $secret)) }}
{{- /* No subPath, with which the file would never change. */}}
{{- $mount := dict "name" "tenants" "mountPath" "/etc/tercet/tenants" "readOnly" true }}
{{- $_ = set . "volumeMounts" (append .volumeMounts $mount) }}
{{- $_ = set .flags "tenants-file" "/etc/tercet/tenants/tenants.yaml" }}
{{- end }}
{{- end }}

{{- define "tercet.resolve.render" -}}
{{- $_ := set . "image" (.image | default (include "tercet.image" (list .root "render"))) }}
{{- $_ = set . "secrets" (dict "TERCET_GRPC_TOKEN" "grpcToken" "HF_TOKEN" "hfToken") }}
{{- end }}

{{- define "tercet.resolve.worker" -}}
{{- $gpu := eq .profile "gpu" }}
{{- $_ := set . "image" (.image | default (include "tercet.image" (list .root (ternary "worker-cuda" "worker-cpu" $gpu)))) }}
{{- $_ = set . "secrets" (dict "TERCET_GRPC_TOKEN" "grpcToken" "HF_TOKEN" "hfToken") }}
{{- include "tercet.resolve.redis" . }}
{{- $_ = set . "resources" (.resources | default dict) }}
{{- range $amounts := pick .resources "requests" "limits" }}
{{- if hasKey ($amounts | default dict) $.gpuResource }}
{{- fail (printf "models.%s: take %s out of %s.resources. Set %s.profile to gpu, and the count with the flag tensor-parallel-size." $.key $.gpuResource $.component $.component) }}
{{- end }}
{{- end }}

{{- $nodes := get .flags "nnodes" | default 1 | int }}
{{- $stages := get .flags "pipeline-parallel-size" | default 1 | int }}
{{- if mod $stages $nodes }}
{{- fail (printf "models.%s: with nnodes %d, set the flag pipeline-parallel-size to that or a multiple of it." .key $nodes) }}
{{- end }}
{{- if gt $nodes 1 }}
{{- /* Not the name of the worker's Service, since a LeaderWorkerSet makes one of its own name. */}}
{{- $_ = set . "group" (print (trimSuffix "worker" .name) "nodes") }}
{{- $_ = merge .flags (dict "distributed-timeout-seconds" .startupSeconds) }}
{{- end }}

{{- if $gpu }}
{{- $ranks := mul (get .flags "tensor-parallel-size" | default 1) (div $stages $nodes) }}
{{- $_ = merge .resources (dict "limits" (dict .gpuResource $ranks)) }}
{{- $toleration := dict "key" .gpuResource "operator" "Exists" "effect" "NoSchedule" }}
{{- $_ = set . "tolerations" (append (.tolerations | default list) $toleration | uniq) }}
{{- /* On auto, a worker that cannot see its GPU would serve on the CPU. Triton takes no float32. */}}
{{- if not (eq (get .flags "dtype") "float32") }}{{ $_ = merge .flags (dict "kernels" "triton") }}{{ end }}
{{- else if and (dig "requests" "cpu" "" .resources) (not (hasKey .flags "num-threads")) }}
{{- /* With no CPU limit, it would start a thread for each of the node's cores. */}}
{{- $_ = set .env "TERCET_NUM_THREADS" (dict "valueFrom" (dict "resourceFieldRef" (dict "resource" "requests.cpu" "divisor" "1"))) }}
{{- end }}
{{- /* Left to choose by their hosts' NUMA nodes, a model's workers could differ in their last bits. */}}
{{- if not $gpu }}{{ $_ = merge .flags (dict "tensor-parallel-size" 1) }}{{ end }}

{{- $_ = set .cache "made" (and .cache.persistent (not .cache.claimName)) }}
{{- if .cache.made }}{{ $_ = set .cache "claimName" .name }}{{ end }}
{{- $exclusive := and .cache.claimName (ne .cache.accessMode "ReadWriteMany") }}
{{- $_ = set . "mostReplicas" (ternary .autoscaling.maxReplicas (dig "replicas" 1 .) (eq .autoscaling.enabled true) | int) }}
{{- if and $exclusive (gt .mostReplicas 1) }}
{{- fail (printf "models.%s: several workers cannot share a %s cache. Use ReadWriteMany, or one worker." .key .cache.accessMode) }}
{{- end }}
{{- if and $exclusive .group }}
{{- fail (printf "models.%s: a worker's nodes cannot share a %s cache. Use ReadWriteMany." .key .cache.accessMode) }}
{{- end }}
{{- $_ = set . "stopsFirst" (or $gpu $exclusive) }}
{{- include "tercet.resolve.role" . }}
{{- include "tercet.resolve.kvCacheDir" . }}
{{- end }}

{{- define "tercet.resolve.redis" -}}
{{- $redis := include "tercet.redis" .root }}
{{- if $redis }}
{{- $_ := merge .secrets (dict "TERCET_REDIS_PASSWORD" "redisPassword" "TERCET_REDIS_URL" "redisUrl") }}
{{- if eq $redis "bundled" }}
{{- $_ = set .flags "redis-url" (printf "redis://%s-redis:6379" (include "tercet.fullname" .root)) }}
{{- else if .root.Values.redis.url }}
{{- $_ = set .flags "redis-url" .root.Values.redis.url }}
{{- end }}
{{- end }}
{{- end }}

{{/* Those that the workloads have, as a JSON list. */}}
{{- define "tercet.components" -}}
{{- $components := list }}
{{- range include "tercet.workloads" . | fromJsonArray }}
{{- $components = append $components .component }}
{{- end }}
{{- uniq $components | toJson }}
{{- end }}

{{/* The workloads of each model's workers, by the model's key: its workers, and then any prefill workers. */}}
{{- define "tercet.workersByModel" -}}
{{- $models := dict }}
{{- range include "tercet.workloads" . | fromJsonArray }}
{{- if eq .command "worker" }}{{ $_ := set $models .key (append (get $models .key | default list) .) }}{{ end }}
{{- end }}
{{- toJson $models }}
{{- end }}

{{/* The name by which clients and metrics know each model, as a JSON list. */}}
{{- define "tercet.servedNames" -}}
{{- $names := list }}
{{- range include "tercet.workloads" . | fromJsonArray }}
{{- $names = append $names .servedName }}
{{- end }}
{{- compact $names | uniq | toJson }}
{{- end }}
