# A detach waits until an attach that got no answer can no longer land, which takes 8 s here.
nodes: [a]
driver: []
---
kind: Plugin
metadata: {name: disks}
spec: {timeouts: {attach: 4s}}
---
kind: Volume
metadata: {name: v}
spec: {plugin: disks}
---
unanswered: [ControllerPublishVolume]
---
kind: Job
metadata: {name: db}
spec:
  tasks: [{name: t, command: [v1], mounts: [{volume: v, path: d}]}]
---
delete: job/db
---
pass: 7
---
pass: 1
