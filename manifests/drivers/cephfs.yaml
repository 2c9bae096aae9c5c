# CephFS, for nodes whose kernel has the ceph module. Set the file system's name, and wherever they appear the cluster's
# id (`ceph fsid`) and monitors. Make the group that holds the volumes, and store the key of a Ceph user:
#   ceph fs subvolumegroup create cephfs csi
#   berth create secret ceph --from-literal adminID=... --from-literal adminKey=...
# https://github.com/ceph/ceph-csi
#
# The driver's program has been run with this manifest; its image has not. docs/drivers.md says what passed.
apiVersion: berth.dev/v1
kind: Plugin
metadata: {name: cephfs}
spec:
  volumeDefaults:
    # With `mounter: fuse`, mounts die with the plugin, so also set `restartConsumers: true`.
    parameters: {clusterID: my-cluster-id, fsName: cephfs, mounter: kernel}
    secret: default/ceph
  snapshotDefaults:
    parameters: {clusterID: my-cluster-id}
---
apiVersion: berth.dev/v1
kind: Job
metadata: {name: cephfs-controller}
spec:
  tasks:
    - name: plugin
      image: quay.io/cephcsi/cephcsi:v3.12.2
      args:
        - --type=cephfs
        - --controllerserver=true
        - --drivername=cephfs.csi.ceph.com
        - --endpoint=$(CSI_ENDPOINT)
        - --nodeid=$(BERTH_NODE)
      files:
        - path: /etc/ceph-csi-config/config.json
          text: '[{"clusterID": "my-cluster-id", "monitors": ["192.0.2.1:6789"]}]'
      # The driver writes keys here while it uses them.
      tmpfs: [/tmp/csi/keys]
      csiPlugin: {name: cephfs, type: Controller}
---
apiVersion: berth.dev/v1
kind: Job
metadata: {name: cephfs-node}
spec:
  type: System
  tasks:
    - name: plugin
      image: quay.io/cephcsi/cephcsi:v3.12.2
      args:
        - --type=cephfs
        - --nodeserver=true
        - --drivername=cephfs.csi.ceph.com
        - --endpoint=$(CSI_ENDPOINT)
        - --nodeid=$(BERTH_NODE)
      files:
        - path: /etc/ceph-csi-config/config.json
          text: '[{"clusterID": "my-cluster-id", "monitors": ["192.0.2.1:6789"]}]'
      tmpfs: [/tmp/csi/keys, /csi/mountinfo]
      privileged: true
      hostMounts:
        - {source: /sys}
        - {source: /lib/modules, readOnly: true}
      csiPlugin: {name: cephfs, type: Node}
