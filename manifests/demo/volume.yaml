# The plugin creates the disk. By default one task at a time may use it, and it outlives this record.
apiVersion: berth.dev/v1
kind: Volume
metadata:
  name: journal
spec:
  plugin: local
  capacity: 64Mi
