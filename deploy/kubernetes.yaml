# Set the image, the claim that holds the runs and the user id, then: kubectl apply -f kubernetes.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: screener
data:
  screener.yaml: |
    listen: 0.0.0.0:9184
    page_url: http://localhost:9184  # alerts link here: a port-forward, or your ingress
    log_format: json
    resources: {threads: 4, memory: 12GB, download_cap: 50GB}
    watch:
      - dir: /runs
---
apiVersion: v1
kind: Service
metadata:
  name: screener
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: screener}
  ports:
    - {name: http, port: 9184, targetPort: http}
---
# A StatefulSet stops the old pod before it starts the new, and one store takes one daemon.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: screener
spec:
  replicas: 1
  serviceName: screener
  selector:
    matchLabels: {app.kubernetes.io/name: screener}
  template:
    metadata:
      labels: {app.kubernetes.io/name: screener}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9184"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001  # Must be able to read the checkpoints.
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: screener
          image: screener:cpu
          args: [watch, --config, /etc/screener/screener.yaml]
          envFrom:
            - secretRef: {name: screener}
          ports:
            - {name: http, containerPort: 9184}
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 60
            timeoutSeconds: 10
            failureThreshold: 5
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {cpu: "4", memory: 16Gi}  # With the cuda image, add nvidia.com/gpu: 1.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/screener, readOnly: true}
            - {name: runs, mountPath: /runs, readOnly: true}
            - {name: store, mountPath: /var/lib/screener}
            - {name: cache, mountPath: /var/cache/screener}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: screener}
        - name: runs
          # readOnly here also keeps fsGroup from changing the files' owner.
          persistentVolumeClaim: {claimName: training-runs, readOnly: true}
        - name: cache
          emptyDir: {sizeLimit: 60Gi}
        - name: scratch
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: store
      spec:
        accessModes: [ReadWriteOnce]  # Block storage: DuckDB's locks are not safe on NFS.
        resources:
          requests: {storage: 5Gi}
