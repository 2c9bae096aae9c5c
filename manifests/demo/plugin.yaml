# A CSI plugin is an ordinary job. This one is built into berth and keeps its volumes in a folder.
apiVersion: berth.dev/v1
kind: Job
metadata:
  name: csi-local
spec:
  type: System # one copy on every node
  tasks:
    - name: plugin
      command: [berth, csi-local]
      csiPlugin: {name: local, type: Monolith}
