{{- if .Values.oneGpuPerRequest }}
# Templates are checked too, since their claims would be denied where nobody looks.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gpuadmit-one-gpu-per-request}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        resources: [resourceclaims, resourceclaimtemplates]
        operations: [CREATE]
  variables:
    - name: claim
      expression: 'request.kind.kind == "ResourceClaim" ? dyn(object.spec) : dyn(object.spec).spec'
  validations:
    - expression: >-
        !has(variables.claim.devices) || !has(variables.claim.devices.requests) ||
        variables.claim.devices.requests == null ||
        variables.claim.devices.requests.all(asked,
        (has(asked.exactly) ? [asked.exactly] : asked.firstAvailable).all(one,
        one.deviceClassName != "gpuadmit" || (has(one.count) && one.count == 1)))
      message: >-
        a request may be for only one GPU of gpuadmit. For several, write one request for each,
        and a constraint with distinctAttribute: gpuadmit/uuid
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpuadmit-one-gpu-per-request}
spec: {policyName: gpuadmit-one-gpu-per-request, validationActions: [Deny]}
{{- end }}
