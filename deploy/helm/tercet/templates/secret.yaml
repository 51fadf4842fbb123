{{- $name := include "tercet.fullname" . }}
{{- $live := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $data := dict }}
{{- $unnamed := list }}
{{- range $value, $_ := include "tercet.secrets" . | fromJson }}
{{- if .generated }}
{{- $unnamed = append $unnamed (print "secrets." $value ".name") }}
{{- $_ := set $data .key (get $live .key | default (randAlphaNum 40 | b64enc)) }}
{{- end }}
{{- end }}
{{- if $data }}
{{- /* A cluster answers with a list, even an empty one. Without a cluster, every lookup gives nothing. */}}
{{- if not (or .Values.generateSecretsOffline $live (lookup "v1" "Secret" .Release.Namespace "")) }}
{{- fail (printf "With no cluster to read, as under helm template and Argo CD, each rendering would make new keys. Set %s, or set generateSecretsOffline to true." (join ", " $unnamed)) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "tercet.metadata" (dict "root" . "name" $name) | nindent 2 }}
type: Opaque
data:
  {{- toYaml $data | nindent 2 }}
{{- end }}
