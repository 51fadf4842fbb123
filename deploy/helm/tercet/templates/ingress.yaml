{{- if .Values.ingress.enabled }}
{{- $name := print (include "tercet.fullname" .) "-gateway" }}
{{- with .Values.ingress }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "tercet.metadata" (dict "root" $ "name" $name "component" "gateway" "annotations" .annotations) | nindent 2 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecretName }}
  tls:
    - hosts: [{{ quote .host }}]
      secretName: {{ quote .tlsSecretName }}
  {{- end }}
  rules:
    - http:
        paths:
          {{- range $.Values.publicPaths }}
          - path: {{ quote . }}
            {{- /* As a prefix, / would pass /metrics too. ingress-nginx refuses a dot in a Prefix. */}}
            pathType: {{ eq . "/" | ternary "Exact" (contains "." . | ternary "ImplementationSpecific" "Prefix") }}
            backend: {service: {name: {{ $name }}, port: {name: http}}}
          {{- end }}
      {{- with .host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
{{- end }}
