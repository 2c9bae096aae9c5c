# Hetzner Cloud Volumes, for nodes that are Hetzner Cloud servers. Store an API token that may read and write:
#   berth create secret hetzner --from-literal token=...
# https://github.com/hetznercloud/csi-driver
#
# Written from the driver's source and documentation, and not yet run.
apiVersion: berth.dev/v1
kind: Job
metadata: {name: hetzner-controller}
spec:
  count: 2
  tasks:
    - name: plugin
      image: docker.io/hetznercloud/hcloud-csi-driver:v2.22.1
      args: [-controller]
      secretEnv:
        HCLOUD_TOKEN: {secret: hetzner, key: token}
      csiPlugin: {name: hetzner, type: Controller}
---
apiVersion: berth.dev/v1
kind: Job
metadata: {name: hetzner-node}
spec:
  type: System
  tasks:
    - name: plugin
      image: docker.io/hetznercloud/hcloud-csi-driver:v2.22.1
      args: [-node]
      privileged: true
      csiPlugin: {name: hetzner, type: Node}
