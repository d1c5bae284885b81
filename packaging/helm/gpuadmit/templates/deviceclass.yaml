apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: gpuadmit}
spec:
  selectors:
    - cel: {expression: 'device.driver == "gpuadmit"'}
  {{- if .Values.enforce }}
  config:
    - opaque: {driver: gpuadmit, parameters: {enforce: true}}
  {{- end }}
