# A Prefect worker for the deployments that `omnigrpo deploy --pool omnigrpo` registers.
# Set the image, the two addresses and the volume claim. It holds no GPU: each stage is a RayJob of its own.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: omnigrpo-worker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: omnigrpo-worker
rules:
  - {apiGroups: [ray.io], resources: [rayjobs], verbs: [create, get, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: omnigrpo-worker
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: omnigrpo-worker}
subjects:
  - {kind: ServiceAccount, name: omnigrpo-worker}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: omnigrpo-worker
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: omnigrpo-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: omnigrpo-worker}
      annotations:
        # An eviction stops the night's run.
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    spec:
      serviceAccountName: omnigrpo-worker
      terminationGracePeriodSeconds: 120  # for its runs to stop their jobs
      shareProcessNamespace: true  # so that the pod's own first process reaps orphans
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: omnigrpo:cuda
          command: [python, -P, -m, omnigrpo.infra.worker, --pool=omnigrpo, --with-healthcheck]
          env:
            - {name: PREFECT_API_URL, value: "http://prefect-server:4200/api"}
            - {name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000"}
            - {name: OMNIGRPO_HOME, value: /shared/omnigrpo}
            - {name: PREFECT_WORKER_WEBSERVER_HOST, value: 127.0.0.1}
            - {name: PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY, value: "false"}
            - {name: DO_NOT_TRACK, value: "1"}
          envFrom:
            # PREFECT_API_AUTH_STRING, HF_TOKEN, the AWS keys, OMNIGRPO_WEBHOOK_URL
            - secretRef: {name: omnigrpo-worker, optional: true}
          livenessProbe:
            exec:
              command: [python, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8080/health')"]
            initialDelaySeconds: 60
            periodSeconds: 60
            timeoutSeconds: 20
            failureThreshold: 30  # a restart stops the night's run, so ride out a short outage of Prefect
          resources:
            requests: {cpu: "1", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            # With the recipes and OMNIGRPO_HOME, at the path at which the jobs see them.
            - {name: shared, mountPath: /shared}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: omnigrpo-shared}
