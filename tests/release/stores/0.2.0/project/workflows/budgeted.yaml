dag:
  name: budgeted
  output: "{{ papers }}"
  budget: {tokens: 1000}
tasks:
  - {name: papers, type: workflow, workflow: papers, child: true}
