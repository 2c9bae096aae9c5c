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
      env: {ENABLE_METRICS: "false"}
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
      # A node instance is on the host's network, so the driver would serve its metrics on the public address.
      env: {ENABLE_METRICS: "false"}
      privileged: true
      csiPlugin: {name: hetzner, type: Node}
