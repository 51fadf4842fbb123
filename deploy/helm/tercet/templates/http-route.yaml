{{- if .Values.httpRoute.enabled }}
{{- $name := print (include "tercet.fullname" .) "-gateway" }}
{{- with .Values.httpRoute }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "tercet.metadata" (dict "root" $ "name" $name "component" "gateway" "annotations" .annotations) | nindent 2 }}
spec:
  parentRefs:
    {{- toYaml .parentRefs | nindent 4 }}
  {{- with .hostnames }}
  hostnames:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    {{- /* Older releases of the Gateway API take eight matches in a rule. */}}
    {{- range chunk 8 $.Values.publicPaths }}
    - matches:
        {{- range . }}
        - path: {type: {{ eq . "/" | ternary "Exact" "PathPrefix" }}, value: {{ quote . }}}
        {{- end }}
      timeouts:
        request: {{ quote $.Values.httpRoute.timeout }}
      backendRefs:
        - {name: {{ $name }}, port: {{ int $.Values.gateway.service.port }}}
    {{- end }}
{{- end }}
{{- end }}
