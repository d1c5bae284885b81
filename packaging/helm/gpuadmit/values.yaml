# The image that you built from packaging/Containerfile. Required.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The nodes that have GPUs.
nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# Holds every pod to its size, unless its claim says `enforce: false`.
enforce: false

daemon:
  # False uses the gpuadmitd that runs on each host.
  inPod: true
  # The folder of its socket on the host, where the host's own jobs find it too.
  socketDir: /run/gpuadmit
  # The rest is for a daemon in the pod. This runtime gives it NVIDIA's driver; "" is the default one.
  runtimeClassName: nvidia
  stateDir: /var/lib/gpuadmit
  # The text of its config.toml.
  config: ""
  extraArgs: []
  resources:
    requests: {cpu: 10m, memory: 128Mi}

plugin:
  kubeletDir: /var/lib/kubelet
  cdiDir: /var/run/cdi
  # The CDI kind that has each GPU by its UUID.
  gpuKind: nvidia.com/gpu
  # How long memory must be free before it is published.
  riseDelay: 10s
  extraArgs: []
  resources:
    requests: {cpu: 10m, memory: 32Mi}

hostNetwork: false
priorityClassName: system-node-critical
# Of both containers. They are root, so as to own the host's folders, and need no capability.
securityContext:
  runAsUser: 0
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seLinuxOptions: {type: spc_t}

# Denies a request for several GPUs at once, which crashes the scheduler of Kubernetes 1.34.
oneGpuPerRequest: true
