{{/* Where cache blocks are kept, and how they pass between workers. The first two take a workload of workers. */}}

{{- define "tercet.resolve.role" -}}
{{- if hasKey .flags "role" }}
{{- fail (printf "models.%s: the chart sets the flag role, so take it out. For prefill and decode workers, set models.%s.prefill.enabled to true." .key .key) }}
{{- end }}
{{- if .hasRoles }}{{ $_ := set .flags "role" (eq .component "prefill" | ternary "prefill" "decode") }}{{ end }}
{{- end }}

{{- define "tercet.resolve.kvCacheDir" -}}
{{- $dir := .kvCacheDir | default dict }}
{{- $where := printf "models.%s.worker.kvCacheDir" .key }}
{{- if or $dir.claimName $dir.persistent }}
{{- range $flag, $_ := pick .flags "kv-cache-dir" "kv-cache-dir-size" }}
{{- fail (printf "%s sets the flag %s, so take that out. The folder's limit is fillPercent of size." $where $flag) }}
{{- end }}
{{- if not $dir.size }}
{{- fail (print $where " needs size, such as 200Gi. With claimName, give the size of that claim.") }}
{{- end }}
{{- if not $dir.claimName }}
{{- $_ := set $dir "claimName" (print (trimSuffix .component .name) "kv-cache") }}
{{- $_ = set $dir "made" (eq .component "worker") }}
{{- end }}
{{- $volume := dict "name" "kv-cache" "persistentVolumeClaim" (pick $dir "claimName") }}
{{- $_ := set . "volumes" (append .volumes $volume) }}
{{- $_ = set . "volumeMounts" (append .volumeMounts (dict "name" "kv-cache" "mountPath" "/kv-cache")) }}
{{- $_ = set .flags "kv-cache-dir" "/kv-cache" }}
{{- /* Not from the number of workers, or scaling would restart them all. */}}
{{- $_ = set .flags "kv-cache-dir-size" (div (mul (include "tercet.bytes" $dir.size) $dir.fillPercent) 100) }}
{{- if ne $dir.accessMode "ReadWriteMany" }}{{ $_ = set . "stopsFirst" true }}{{ end }}
{{- end }}
{{- end }}

{{/* Of a Kubernetes quantity. */}}
{{- define "tercet.bytes" -}}
{{- $units := dict "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 "Ki" 0x1p10 "Mi" 0x1p20 "Gi" 0x1p30 "Ti" 0x1p40 "Pi" 0x1p50 }}
{{- $unit := regexFind "[a-zA-Z]+$" (toString .) }}
{{- mulf (toString . | trimSuffix $unit) (get $units $unit | default 1) | int64 }}
{{- end }}

{{/* Takes a workload of workers, and refuses what one of them cannot do. */}}
{{- define "tercet.checkBlockCopies" -}}
{{- $where := printf "models.%s.%s" .key .component }}
{{- $offloaded := get .flags "kv-offloading-size" | float64 }}
{{- $copier := "" }}
{{- if .hasRoles }}{{ $copier = "prefill workers" }}
{{- else if (.kvCacheDir).claimName }}{{ $copier = "kvCacheDir" }}
{{- else if get .flags "kv-cache-dir" }}{{ $copier = "the flag kv-cache-dir" }}
{{- else if $offloaded }}{{ $copier = "the flag kv-offloading-size" }}
{{- else if eq (get .flags "kv-transfer") "nixl" }}{{ $copier = "kv-transfer: nixl" }}
{{- end }}
{{- if and $copier .group }}
{{- fail (printf "%s: nnodes above 1 cannot go with %s. Drop one of the two." $where $copier) }}
{{- end }}
{{- if and $copier (not (dig "enable-prefix-caching" true .flags)) }}
{{- fail (printf "%s: enable-prefix-caching: false cannot go with %s. Drop one of the two." $where $copier) }}
{{- end }}
{{- if and .hasRoles (eq (get .flags "kv-transfer") "off") }}
{{- fail (print $where ": kv-transfer: off cannot go with prefill workers. Drop one of the two.") }}
{{- end }}
{{- if and .hasRoles (get .flags "grpc-certfile") (not (get .flags "grpc-ca-file")) }}
{{- fail (print $where ": with grpc-certfile and prefill workers, set the flag grpc-ca-file too, so that workers can call each other.") }}
{{- end }}
{{- range $kind, $amounts := pick .resources "requests" "limits" }}
{{- if and $offloaded $amounts.memory (ge (mulf $offloaded 0x1p30) (include "tercet.bytes" $amounts.memory | float64)) }}
{{- fail (printf "%s: kv-offloading-size takes %v GiB of the Pod's memory, and resources.%s.memory is %v. Add it to what the worker needs." $where $offloaded $kind $amounts.memory) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list WORKERS PREFILL_WORKERS) of one model, and refuses those that could not use each other's blocks. */}}
{{- define "tercet.checkRoles" -}}
{{- $decode := index . 0 }}
{{- $prefill := index . 1 }}
{{- $alike := list "revision" "tokenizer" "trust-remote-code" "hf-overrides" "max-model-len" "runner" "convert" "pooler-config" "limit-mm-per-prompt" }}
{{- range concat $alike (list "quantization" "block-size" "kv-cache-dtype" "speculative-config") }}
{{- $ours := dig . nil $decode.flags | toJson | replace "null" "unset" }}
{{- $theirs := dig . nil $prefill.flags | toJson | replace "null" "unset" }}
{{- if ne $ours $theirs }}
{{- fail (printf "models.%s: the flag %s is %s for worker and %s for prefill, and both roles need the same. Set it under worker.flags alone." $decode.key . $ours $theirs) }}
{{- end }}
{{- end }}
{{- $formats := list }}
{{- range . }}
{{- $kernels := dig "kernels" "auto" .flags | replace "auto" .profile }}
{{- $formats = append $formats (eq $kernels "cpu" | ternary "float16" (dig "dtype" "auto" .flags)) }}
{{- end }}
{{- if and (ne (first $formats) (last $formats)) (eq (dig "kv-cache-dtype" "auto" $decode.flags) "auto") }}
{{- fail (printf "models.%s: the cache's format is %s for worker and %s for prefill, and both roles need the same. It is float16 on the cpu kernels, and elsewhere the flag dtype, so set that." $decode.key (first $formats) (last $formats)) }}
{{- end }}
{{- $cache := $decode.cache }}
{{- if and $cache.claimName (eq $cache.claimName $prefill.cache.claimName) (ne $cache.accessMode "ReadWriteMany") }}
{{- fail (printf "models.%s: workers and prefill workers cannot share a %s cache. Use ReadWriteMany, or name another claim in prefill.cache." $decode.key $cache.accessMode) }}
{{- end }}
{{- end }}

{{/* Takes the root, and makes all the checks of this file. */}}
{{- define "tercet.checkBlocks" -}}
{{- range $key, $model := .Values.models }}
{{- if and ($model).prefill (not $.Values.prefill.enabled) (not (hasKey $model.prefill "enabled")) }}
{{- fail (printf "models.%s.prefill needs enabled: true, or enabled: false to keep its settings unused." $key) }}
{{- end }}
{{- end }}
{{- $owners := dict }}
{{- range $key, $workers := include "tercet.workersByModel" . | fromJson }}
{{- $pods := 0 }}
{{- range $workers }}
{{- include "tercet.checkBlockCopies" . }}
{{- $pods = add $pods .mostReplicas }}
{{- end }}
{{- if (first $workers).hasRoles }}
{{- include "tercet.checkRoles" $workers }}
{{- $own := include "tercet.overlay" (list $.Values.prefill (dig $key "prefill" dict $.Values.models)) | fromJson }}
{{- if and (hasKey $own "replicas") (last $workers).autoscaling.enabled (not ($own.autoscaling).enabled) }}
{{- fail (printf "models.%s.prefill has replicas, but inherits the workers' autoscaling. Set prefill.autoscaling.enabled to false, or drop replicas." $key) }}
{{- end }}
{{- end }}
{{- $dir := (first $workers).kvCacheDir }}
{{- if ($dir).claimName }}
{{- if and (ne $dir.accessMode "ReadWriteMany") (gt $pods 1) }}
{{- fail (printf "models.%s: up to %d workers cannot share a %s kvCacheDir. Use ReadWriteMany, or one worker." $key $pods $dir.accessMode) }}
{{- end }}
{{- with get $owners $dir.claimName }}
{{- fail (printf "models.%s and models.%s both keep blocks on the claim %s. Give each its own worker.kvCacheDir.claimName." . $key $dir.claimName) }}
{{- end }}
{{- $_ := set $owners $dir.claimName $key }}
{{- end }}
{{- end }}
{{- end }}
