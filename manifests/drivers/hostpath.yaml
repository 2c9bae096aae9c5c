# Kubernetes' sample driver: folders that stay on the node where they were made. It is for testing, not for real data.
# https://github.com/kubernetes-csi/csi-driver-host-path
#
# It runs here as a process, so each agent needs root and `hostpathplugin` in /usr/local/bin. The same program is
# published as the image registry.k8s.io/sig-storage/hostpathplugin:v1.17.1.
apiVersion: berth.dev/v1
kind: Job
metadata: {name: hostpath}
spec:
  type: System
  tasks:
    - name: plugin
      command: [hostpathplugin]
      args:
        - --endpoint=$(CSI_ENDPOINT)
        - --nodeid=$(BERTH_NODE)
        - --statedir=$(BERTH_DATA_DIR)/hostpath-$(BERTH_NODE)
        # Add --enable-attach for an attach step.
      csiPlugin: {name: hostpath, type: Monolith}
