# Under onNodeLoss: Detach, a lost node loses its volume after exactly detachAfter, which is 30 s.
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
unplug: a
---
pass: 29
---
pass: 1
