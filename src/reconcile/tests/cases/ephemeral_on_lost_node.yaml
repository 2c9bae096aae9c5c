# An allocation with an ephemeral volume leaves a lost node under onNodeLoss: Detach.
nodes: [a, b, c]
driver: []
---
kind: Plugin
metadata: {name: disks}
spec: {onNodeLoss: Detach}
---
kind: Job
metadata: {name: cache}
spec:
  volumeTemplates: [{name: data, ephemeral: true, spec: {plugin: disks}}]
  tasks: [{name: t, command: [v1], mounts: [{template: data, path: d}]}]
---
unplug: a
---
pass: 35
