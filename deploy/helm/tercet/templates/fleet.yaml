{{- /* The gateways' fleet file: the entries of `models` that have a weight. A change to it restarts nothing. */}}
{{- $workloads := include "tercet.workloads" . | fromJsonArray }}
{{- $file := dict "version" 1 "render" list "workers" list "weights" dict }}
{{- range $w := $workloads }}
{{- if .versionOf }}
{{- $section := eq .command "render" | ternary "render" "workers" }}
{{- $_ := set $file $section (append (get $file $section) (print .name ":9000")) }}
{{- $name := first .versionOf }}
{{- $weights := dict }}
{{- range $workloads }}
{{- if and (ne .key $w.key) (eq .servedName $w.servedName) }}
{{- fail (printf "models.%s and models.%s are both served as %s. Give one a served-model-name such as %s@v2." $w.key .key .servedName $name) }}
{{- else if and (not .versionOf) (eq .servedName $name) }}
{{- fail (printf "models.%s is a version of %s, so models.%s needs a weight too." $w.key $name .key) }}
{{- else if and .versionOf (eq (first .versionOf) $name) }}
{{- $_ = set $weights .servedName .weight }}
{{- end }}
{{- end }}
{{- $total := 0.0 }}
{{- range $weights }}{{ $total = addf $total . }}{{ end }}
{{- if or (lt $total 99.9) (gt $total 100.1) }}
{{- fail (printf "models.%s: the weights of the versions of %s add up to %v, not 100. Those are the entries that are served as %s or %s@VERSION." .key $name $total $name $name) }}
{{- end }}
{{- range .versionOf }}{{ $_ = set $file.weights . $weights }}{{ end }}
{{- end }}
{{- end }}
{{- with first $workloads }}
{{- if and $file.weights (not (include "tercet.redis" $)) (or .autoscaling.enabled (ne (int .replicas) 1)) }}
{{- fail "Versions by weight need Redis, in which gateways share each conversation's version; or a single gateway." }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tercet.metadata" (dict "root" . "name" (print (include "tercet.fullname" .) "-fleet")) | nindent 2 }}
data:
  fleet.yaml: |
    {{- toYaml $file | nindent 4 }}
