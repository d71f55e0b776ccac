# Markov as a Job that fans work out to more Jobs. If its pod is lost, the replacement runs the
# same command, finds the run in Postgres and attaches to the Jobs that are already there.
apiVersion: v1
kind: ConfigMap
metadata:
  name: shards-workflow
data:
  shards.yaml: |
    vars:
      worker_image: docker.io/library/busybox:1.37
      shards: [north, south, east, west]
      seconds: 5

    workflows:
      - name: main
        steps:
          - name: process
            type: k8s_job
            for_each: shards
            as: shard
            for_each_key: "."
            timeout: 10m
            register: processed
            params:
              image: "{{ worker_image }}"
              command: [sh, -c, "sleep {{ seconds }}; echo 'processed {{ shard }}'"]
              resources:
                requests: {cpu: 10m, memory: 16Mi}
                limits: {memory: 64Mi}

          - name: summarise
            type: shell_exec
            params:
              command: "printf %s \"{{ processed | pluck:'processed.logs' | join:'' }}\""
              live_output: true
---
apiVersion: batch/v1
kind: Job
metadata:
  name: shards
spec:
  backoffLimit: 6
  podFailurePolicy:
    rules:
      - action: Ignore # an eviction does not count towards backoffLimit
        onPodConditions: [{type: DisruptionTarget}]
      - action: FailJob # the run itself failed, or the command line is wrong
        onExitCodes: {operator: In, values: [1, 2]}
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: markov
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: markov
          image: markov:latest
          imagePullPolicy: IfNotPresent
          command: [markov, run, /etc/markov/shards.yaml]
          args: [--run-id, $(JOB_NAME), --resume, --wait, --source-integrity, strict]
          env:
            - name: JOB_NAME # one run for each Job name
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
            - name: MARKOV_STATE_STORE
              valueFrom:
                secretKeyRef: {name: markov-state, key: dsn}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: workflow, mountPath: /etc/markov, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: workflow, configMap: {name: shards-workflow}}
        - {name: tmp, emptyDir: {}}
