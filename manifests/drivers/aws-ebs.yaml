# Amazon EBS, for nodes that are EC2 instances. Set AWS_REGION, and store keys that have the driver's IAM policy:
#   berth create secret aws-ebs --from-literal id=... --from-literal key=...
# https://github.com/kubernetes-sigs/aws-ebs-csi-driver
#
# Written from the driver's source and documentation, and not yet run.
apiVersion: berth.dev/v1
kind: Plugin
metadata: {name: aws-ebs}
spec:
  # As long as the driver's own manifests allow an attach.
  timeouts: {attach: 6m, detach: 6m}
  maxConcurrentCalls: 10
  volumeDefaults:
    parameters: {type: gp3}
---
apiVersion: berth.dev/v1
kind: Job
metadata: {name: aws-ebs-controller}
spec:
  count: 2
  tasks:
    - name: plugin
      image: public.ecr.aws/ebs-csi-driver/aws-ebs-csi-driver:v1.64.0
      args: [controller, "--endpoint=$(CSI_ENDPOINT)", --batching=true]
      env: {AWS_REGION: eu-central-1}
      # To use the instance's role instead, drop these and set `network: Host`.
      secretEnv:
        AWS_ACCESS_KEY_ID: {secret: aws-ebs, key: id}
        AWS_SECRET_ACCESS_KEY: {secret: aws-ebs, key: key}
      csiPlugin: {name: aws-ebs, type: Controller}
---
apiVersion: berth.dev/v1
kind: Job
metadata: {name: aws-ebs-node}
spec:
  type: System
  tasks:
    - name: plugin
      image: public.ecr.aws/ebs-csi-driver/aws-ebs-csi-driver:v1.64.0
      # The driver's other sources of the instance's id and zone need Kubernetes.
      args: [node, "--endpoint=$(CSI_ENDPOINT)", --metadata-sources=imds]
      privileged: true
      csiPlugin: {name: aws-ebs, type: Node}
