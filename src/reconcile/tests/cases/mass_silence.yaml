# Nothing moves when most nodes fall silent at once.
nodes: [a, b, c]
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
kind: Plugin
metadata: {name: disks}
spec: {onNodeLoss: Detach}
---
unplug: b
---
unplug: a
---
pass: 120
