# Allocations spread over the nodes, and then go to the least busy.
nodes: [a, b, c]
---
kind: Job
metadata: {name: first}
spec:
  count: 4
  tasks: [{name: t, command: [v1]}]
---
kind: Job
metadata: {name: second}
spec:
  count: 2
  tasks: [{name: t, command: [v1]}]
