# Ceph block devices, for nodes whose kernel has the rbd module. Set the pool, and wherever they appear the cluster's
# id (`ceph fsid`) and monitors. Then store the key of a Ceph user:
#   berth create secret ceph --from-literal userID=... --from-literal userKey=...
# https://github.com/ceph/ceph-csi
#
# The driver's program has been run with this manifest; its image has not. docs/drivers.md says what passed.
apiVersion: berth.dev/v1
kind: Plugin
metadata: {name: ceph-rbd}
spec:
  volumeDefaults:
    parameters: {clusterID: my-cluster-id, pool: rbd, imageFeatures: layering}
    secret: default/ceph
    fsType: ext4
  snapshotDefaults:
    parameters: {clusterID: my-cluster-id}
---
apiVersion: berth.dev/v1
kind: Job
metadata: {name: ceph-rbd-controller}
spec:
  tasks:
    - name: plugin
      image: quay.io/cephcsi/cephcsi:v3.12.2
      args:
        - --type=rbd
        - --controllerserver=true
        - --drivername=rbd.csi.ceph.com
        - --endpoint=$(CSI_ENDPOINT)
        - --nodeid=$(BERTH_NODE)
      files:
        - path: /etc/ceph-csi-config/config.json
          text: '[{"clusterID": "my-cluster-id", "monitors": ["192.0.2.1:6789"]}]'
      # The driver writes keys here while it uses them.
      tmpfs: [/tmp/csi/keys]
      csiPlugin: {name: ceph-rbd, type: Controller}
---
apiVersion: berth.dev/v1
kind: Job
metadata: {name: ceph-rbd-node}
spec:
  type: System
  tasks:
    - name: plugin
      image: quay.io/cephcsi/cephcsi:v3.12.2
      args:
        - --type=rbd
        - --nodeserver=true
        - --drivername=rbd.csi.ceph.com
        - --endpoint=$(CSI_ENDPOINT)
        - --nodeid=$(BERTH_NODE)
      files:
        - path: /etc/ceph-csi-config/config.json
          text: '[{"clusterID": "my-cluster-id", "monitors": ["192.0.2.1:6789"]}]'
      tmpfs: [/tmp/csi/keys]
      privileged: true
      hostPID: true
      hostMounts:
        - {source: /sys}
        - {source: /run/mount}
        - {source: /lib/modules, readOnly: true}
      csiPlugin: {name: ceph-rbd, type: Node}
