# A template's disk is made where its allocation lands, and keeps it in that zone.
nodes: ['a:east', 'b:west', 'c:east']
driver: [Topology]
---
kind: Job
metadata: {name: db}
spec:
  volumeTemplates: [{name: data, spec: {plugin: disks}}]
  tasks: [{name: t, command: [v1], mounts: [{template: data, path: d}]}]
---
kind: Node
metadata: {name: a}
spec: {drain: true}
