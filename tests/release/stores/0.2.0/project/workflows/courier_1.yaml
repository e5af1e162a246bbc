dag: {name: courier, version: "1", output: "{{ van }}"}
tasks:
  - {name: van, type: value, value: "van 1 from ${DEPOT}"}
