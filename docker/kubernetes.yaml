# kubectl apply -f docker/kubernetes.yaml     two pods train one model
# It needs the CUDA image of docker/Dockerfile, and a service account `recsys` that may use the bucket.
apiVersion: v1
kind: Service
metadata: {name: recsys}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: recsys}
---
apiVersion: batch/v1
kind: Job
metadata: {name: recsys}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6
  podFailurePolicy:
    rules:
      # An eviction or a preemption is no failure of the run, and doesn't count against the limit.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    spec:
      subdomain: recsys
      restartPolicy: Never
      terminationGracePeriodSeconds: 300
      serviceAccountName: recsys
      containers:
        - name: train
          image: recsys:cuda
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=gpu
            - --rdzv-backend=c10d
            - --rdzv-endpoint=recsys-0.recsys:29500
            - --rdzv-id=recsys
            - --max-restarts=3
            - --shutdown-timeout=270
            - -m
            - recsys
            - train
            - run_dir=s3://shop/runs/ranker
            - data=file
            - data.path=s3://shop/logs
            - data.label=clicked
          env:
            - {name: RECSYS_CACHE_DIR, value: "s3://shop/cache"}
            - {name: GLOO_SOCKET_IFNAME, value: eth0}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # NCCL needs more than the 64 MB that a container has there.
        - {name: shm, emptyDir: {medium: Memory}}
