# An update takes down no more than maxUnavailable at a time.
nodes: [a, b]
---
kind: Job
metadata: {name: web}
spec:
  count: 5
  tasks: [{name: t, command: [v1]}]
---
pass: 1
---
kind: Job
metadata: {name: web}
spec:
  count: 5
  update: {maxUnavailable: 2, minReady: 1s}
  tasks: [{name: t, command: [v2]}]
---
pass: 3
