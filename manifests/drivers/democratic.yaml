# democratic-csi, for a ZFS dataset for each volume on TrueNAS or any ZFS server, shared by NFS. Its project has an
# example of the driver's settings for each kind of server. They hold a login, so store yours as a Secret:
#   berth create secret democratic --from-file driver.yaml
# https://github.com/democratic-csi/democratic-csi
#
# Written from the driver's source and documentation, and not yet run.
apiVersion: berth.dev/v1
kind: Plugin
metadata:
  name: democratic
  # The driver's settings may name datasets after their volumes.
  annotations: {berth.dev/extra-create-metadata: "true"}
spec:
  volumeDefaults: {fsType: nfs}
---
apiVersion: berth.dev/v1
kind: Job
metadata: {name: democratic-controller}
spec:
  tasks:
    - name: plugin
      image: docker.io/democraticcsi/democratic-csi:v1.9.5
      args:
        - --csi-mode=controller
        - --csi-name=org.democratic-csi.nfs
        - --csi-version=1.5.0
        - --driver-config-file=/config/driver.yaml
        - --server-socket=/csi/csi.sock
      files:
        - {path: /config/driver.yaml, secret: democratic, key: driver.yaml}
      csiPlugin: {name: democratic, type: Controller}
---
apiVersion: berth.dev/v1
kind: Job
metadata: {name: democratic-node}
spec:
  type: System
  tasks:
    - name: plugin
      image: docker.io/democraticcsi/democratic-csi:v1.9.5
      args:
        - --csi-mode=node
        - --csi-name=org.democratic-csi.nfs
        - --csi-version=1.5.0
        - --driver-config-file=/config/driver.yaml
        - --server-socket=/csi/csi.sock
      files:
        - {path: /config/driver.yaml, secret: democratic, key: driver.yaml}
      env: {CSI_NODE_ID: "$(BERTH_NODE)"}
      privileged: true
      csiPlugin: {name: democratic, type: Node}
