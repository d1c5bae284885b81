apiVersion: v1
kind: ServiceAccount
metadata: {name: gpuadmit, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuadmit}
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, watch]
  # For the node's UID, by which its slices go when it does.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuadmit}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuadmit}
subjects:
  - {kind: ServiceAccount, name: gpuadmit, namespace: {{ .Release.Namespace | quote }}}
---
# A role cannot say "only its own", so this does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gpuadmit-own-slices}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        resources: [resourceslices]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: by-the-plugin
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:gpuadmit"
  variables:
    - name: slice
      expression: 'request.operation == "DELETE" ? oldObject.spec : object.spec'
    - name: nodes
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
  validations:
    - expression: variables.slice.driver == "gpuadmit" && variables.slice.?nodeName.orValue("") in variables.nodes
      message: gpuadmit's plugin may change only its own slices, on the node that its token names
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpuadmit-own-slices}
spec: {policyName: gpuadmit-own-slices, validationActions: [Deny]}
