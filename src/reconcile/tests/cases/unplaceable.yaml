# A job that cannot be placed counts the nodes by reason.
nodes: ['a:r1', 'b:r1', 'c:r2', 'd:r1']
---
kind: Node
metadata: {name: a}
spec: {unschedulable: true}
---
kind: Job
metadata: {name: big}
spec:
  nodeSelector: {rack: r1}
  tasks: [{name: t, command: [v1], resources: {cpu: 5}}]
