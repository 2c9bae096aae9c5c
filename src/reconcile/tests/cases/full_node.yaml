# A node at the volume limit of its plugin takes no further volume.
nodes: [a]
driver: []
maxVolumes: 1
---
kind: Volume
metadata: {name: one}
spec: {plugin: disks}
---
kind: Job
metadata: {name: one}
spec:
  tasks: [{name: t, command: [v1], mounts: [{volume: one, path: d}]}]
---
kind: Volume
metadata: {name: two}
spec: {plugin: disks}
---
kind: Job
metadata: {name: two}
spec:
  tasks: [{name: t, command: [v1], mounts: [{volume: two, path: d}]}]
