apiVersion: v2
name: gpuadmit
description: Pods ask for GPU memory by size, and each host's ledger makes sure that it is there
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.34.0-0"
