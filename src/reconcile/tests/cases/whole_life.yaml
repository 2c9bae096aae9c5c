# A disk is created, attached, detached and deleted, each after the one before.
nodes: [a]
driver: []
---
kind: Volume
metadata: {name: v}
spec: {plugin: disks, reclaim: Delete}
---
kind: Job
metadata: {name: db}
spec:
  tasks: [{name: t, command: [v1], mounts: [{volume: v, path: d}]}]
---
delete: volume/v
---
delete: job/db
