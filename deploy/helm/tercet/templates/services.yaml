{{- range include "tercet.workloads" . | fromJsonArray }}
---
apiVersion: v1
kind: Service
metadata:
  {{- $metadata := dict "root" $ "name" .name "component" .component "key" .key "annotations" (.service).annotations }}
  {{- include "tercet.metadata" $metadata | nindent 2 }}
spec:
  selector:
    {{- include "tercet.selector" (list $ .component .key) | nindent 4 }}
    {{- if .group }}
    tercet/node: leader
    {{- end }}
  {{- if eq .component "gateway" }}
  type: {{ .service.type }}
  ports:
    - {name: http, port: {{ int .service.port }}, targetPort: http, appProtocol: {{ include "tercet.scheme" $ }}}
  {{- else }}
  clusterIP: None
  # Gateways see for themselves when a Pod is warm or draining. Listing it from the start takes DNS's cache out of that.
  publishNotReadyAddresses: true
  ports:
    # Gateways dial a Pod's address. A mesh that took this port for gRPC would route by name, and refuse them.
    - {name: grpc, port: 9000, targetPort: grpc, appProtocol: tcp}
    - {name: http, port: 8000, targetPort: http, appProtocol: tcp}
  {{- end }}
{{- with get .flags "metrics-port" }}
---
{{- /* Apart from the gateway's own Service, which may be a LoadBalancer. */}}
{{- $gateway := print (include "tercet.fullname" $) "-gateway" }}
apiVersion: v1
kind: Service
metadata:
  {{- $metadata := dict "root" $ "name" (print $gateway "-metrics") "component" "gateway" "labels" (dict "tercet/job" $gateway) }}
  {{- include "tercet.metadata" $metadata | nindent 2 }}
spec:
  selector:
    {{- include "tercet.selector" (list $ "gateway" "") | nindent 4 }}
  clusterIP: None
  ports:
    - {name: metrics, port: {{ int . }}, targetPort: metrics, appProtocol: tcp}
{{- end }}
{{- end }}
