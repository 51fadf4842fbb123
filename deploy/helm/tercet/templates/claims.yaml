{{- range $w := include "tercet.workloads" . | fromJsonArray }}
{{- range list .cache .kvCacheDir }}
{{- if and . .made }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "tercet.metadata" (dict "root" $ "name" .claimName "component" $w.component "key" $w.key) | nindent 2 }}
spec:
  accessModes: [{{ .accessMode }}]
  {{- with .storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .size }}
{{- end }}
{{- end }}
{{- end }}
