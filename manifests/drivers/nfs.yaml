# A folder for each volume, on an NFS server that you already have. Set `server` and `share`.
# https://github.com/kubernetes-csi/csi-driver-nfs
#
# The driver's program has been run with this manifest; its image has not. docs/drivers.md says what passed.
apiVersion: berth.dev/v1
kind: Plugin
metadata: {name: nfs}
spec:
  # The driver copies a snapshot or a clone within one call, and begins again if that call times out.
  timeouts: {create: 20m}
  volumeDefaults:
    parameters: {server: nfs.example.com, share: /exports/berth}
---
apiVersion: berth.dev/v1
kind: Job
metadata: {name: nfs-controller}
spec:
  tasks:
    - name: plugin
      image: registry.k8s.io/sig-storage/nfsplugin:v4.13.4
      args: ["--endpoint=$(CSI_ENDPOINT)", "--nodeid=$(BERTH_NODE)"]
      # The controller mounts the share too, to make and remove the folders.
      privileged: true
      network: Host
      csiPlugin: {name: nfs, type: Controller}
---
apiVersion: berth.dev/v1
kind: Job
metadata: {name: nfs-node}
spec:
  type: System
  tasks:
    - name: plugin
      image: registry.k8s.io/sig-storage/nfsplugin:v4.13.4
      args: ["--endpoint=$(CSI_ENDPOINT)", "--nodeid=$(BERTH_NODE)"]
      privileged: true
      csiPlugin: {name: nfs, type: Node}
