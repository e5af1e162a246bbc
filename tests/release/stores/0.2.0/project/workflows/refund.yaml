dag: {name: refund}
tasks:
  - {name: reason, type: value, value: "{{ params.reason }}", on_error: continue}
  - {name: refund, type: tool, tool: refund, depends_on: [reason]}
