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
    - name: choices
      expression: >-
        variables.claim.?devices.?requests.orValue([])
        .map(one, has(one.exactly) ? [one.exactly] : one.firstAvailable)
  validations:
    - expression: >-
        !variables.choices.exists(some, some.exists(one,
        one.deviceClassName == "gpuadmit" && one.?count.orValue(0) != 1))
      message: >-
        a request may be for only one GPU of gpuadmit. For several, write one request for each,
        and a constraint with distinctAttribute: gpuadmit/uuid
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpuadmit-one-gpu-per-request}
spec: {policyName: gpuadmit-one-gpu-per-request, validationActions: [Deny]}
{{- end }}
