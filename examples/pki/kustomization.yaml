apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: edge
resources:
  - namespace.yaml
  - account.yaml
  - class.yaml
  - deployment.yaml
