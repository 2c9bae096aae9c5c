# Of a writer and a reader on each of two nodes, MultiNodeSingleWriter admits the first writer and both readers.
nodes: ['a:a', 'b:b']
driver: []
---
kind: Volume
metadata: {name: v}
spec: {plugin: disks, accessMode: MultiNodeSingleWriter}
---
kind: Job
metadata: {name: writer-on-a}
spec:
  nodeSelector: {rack: a}
  tasks: [{name: t, command: [v1], mounts: [{volume: v, path: d}]}]
---
kind: Job
metadata: {name: writer-on-b}
spec:
  nodeSelector: {rack: b}
  tasks: [{name: t, command: [v1], mounts: [{volume: v, path: d}]}]
---
kind: Job
metadata: {name: reader-on-a}
spec:
  nodeSelector: {rack: a}
  tasks: [{name: t, command: [v1], mounts: [{volume: v, path: d, readOnly: true}]}]
---
kind: Job
metadata: {name: reader-on-b}
spec:
  nodeSelector: {rack: b}
  tasks: [{name: t, command: [v1], mounts: [{volume: v, path: d, readOnly: true}]}]
