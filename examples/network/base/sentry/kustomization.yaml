apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namePrefix: sentry-
labels:
  - pairs: {role: sentry}
    includeSelectors: true
resources:
  - ../../node
