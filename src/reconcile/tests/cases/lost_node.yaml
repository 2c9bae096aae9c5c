# A lost node keeps its volume until it is fenced.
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
unplug: a
---
pass: 600
---
kind: Node
metadata: {name: a}
spec: {fenced: true}
