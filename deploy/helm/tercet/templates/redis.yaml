{{- if eq (include "tercet.redis" .) "bundled" }}
{{- $name := print (include "tercet.fullname" .) "-redis" }}
{{- $volume := .Values.redis.volume }}
{{- $metadata := include "tercet.metadata" (dict "root" . "name" $name "component" "redis") }}
{{- $selector := include "tercet.selector" (list . "redis" "") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- $metadata | nindent 2 }}
spec:
  replicas: 1
  strategy:
    type: Recreate # two at once would each grant the whole of a limit
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tercet.podLabels" (list . "redis" "" .Values.redis.podLabels) | nindent 8 }}
      {{- with .Values.redis.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "tercet.pod" (list . .Values.redis) | nindent 6 }}
      volumes:
        - name: data
          {{- if or $volume.claimName $volume.persistent }}
          persistentVolumeClaim: {claimName: {{ $volume.claimName | default $name | quote }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [redis-server]
          args: [--port, "6379", --dir, /data, --save, "", --appendonly, "yes", --requirepass, $(REDISCLI_AUTH)]
          volumeMounts:
            - {name: data, mountPath: /data}
          env:
            {{- $env := include "tercet.secretEnv" (list . (dict "REDISCLI_AUTH" "redisPassword")) | fromJson }}
            {{- include "tercet.env" $env | nindent 12 }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec:
              command: [redis-cli, -e, -p, "6379", ping]
            periodSeconds: 5
            timeoutSeconds: 4
          livenessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml (.Values.redis.resources | default dict) | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- $metadata | nindent 2 }}
spec:
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- if and $volume.persistent (not $volume.claimName) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- $metadata | nindent 2 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $volume.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote $volume.size }}
{{- end }}
{{- end }}
