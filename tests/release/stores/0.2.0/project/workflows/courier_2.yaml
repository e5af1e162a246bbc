dag: {name: courier, version: "2", output: "{{ van }}"}
tasks:
  - {name: van, type: value, value: "van 2 from ${DEPOT}"}
