# An update on the same node keeps the Attachment.
nodes: [a, b]
driver: []
---
kind: Volume
metadata: {name: v}
spec: {plugin: disks}
---
kind: Job
metadata: {name: db}
spec:
  tasks: [{name: t, command: [v1], mounts: [{volume: v, path: d}]}]
---
pass: 1
---
kind: Job
metadata: {name: db}
spec:
  tasks: [{name: t, command: [v2], mounts: [{volume: v, path: d}]}]
