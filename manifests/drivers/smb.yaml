# A folder for each volume, on an SMB share that you already have. Set `source`, and store the share's login:
#   berth create secret smb --from-literal username=... --from-literal password=...
# https://github.com/kubernetes-csi/csi-driver-smb
#
# SMB has no owners. In place of a Volume's `owner`, give it `mountFlags: [uid=999, gid=999]`.
#
# Written from the driver's source and documentation, and not yet run.
apiVersion: berth.dev/v1
kind: Plugin
metadata: {name: smb}
spec:
  # The driver copies a clone within one call, and begins again if that call times out.
  timeouts: {create: 20m}
  volumeDefaults:
    parameters: {source: //smb.example.com/berth}
    # The controller needs it too. Without it, the driver makes and removes no folder.
    secret: default/smb
---
apiVersion: berth.dev/v1
kind: Job
metadata: {name: smb-controller}
spec:
  tasks:
    - name: plugin
      image: registry.k8s.io/sig-storage/smbplugin:v1.19.1
      args: ["--endpoint=$(CSI_ENDPOINT)", "--nodeid=$(BERTH_NODE)"]
      # The controller mounts the share too.
      privileged: true
      network: Host
      csiPlugin: {name: smb, type: Controller}
---
apiVersion: berth.dev/v1
kind: Job
metadata: {name: smb-node}
spec:
  type: System
  tasks:
    - name: plugin
      image: registry.k8s.io/sig-storage/smbplugin:v1.19.1
      args: ["--endpoint=$(CSI_ENDPOINT)", "--nodeid=$(BERTH_NODE)"]
      privileged: true
      csiPlugin: {name: smb, type: Node}
