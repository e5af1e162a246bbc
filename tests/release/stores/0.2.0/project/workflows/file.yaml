dag:
  name: file
  version: "1"
  output: ["{{ invoice.scan }}", "{{ invoice.terms | length }}", "{{ rate.tone }}", "{{ charge }}", "{{ papers }}", "{{ ship }}",
    "{{ again }}", "{{ (courier or '') | upper }}"]
tasks:
  - {name: invoice, type: tool, tool: invoice, args: {order: "{{ params.order }}"}}
  - {name: rate, type: llm, prompt_template: "Rate {{ invoice.scan.name }}"}
  - {name: reserve, type: tool, tool: reserve, for_each: ["{{ params.order }}"], args: {order: "{{ item }}"}, depends_on: [rate]}
  - {name: charge, type: tool, tool: charge, args: {order: "{{ params.order }}"}, depends_on: [reserve]}
  - {name: papers, type: wait, condition: "{{ 'signal' in params.order }}", depends_on: [charge]}
  - {name: nap, type: sleep, duration: 3d, condition: "{{ 'timer' in params.order }}", depends_on: [charge]}
  - {name: ship, type: tool, tool: ship, args: {order: "{{ params.order }}"}, depends_on: [charge, papers, nap], join: any}
  - {name: courier, type: workflow, workflow: courier, condition: "{{ 'twice' in params.order }}", depends_on: [charge]}
  - {name: again, type: wait, signal: papers, condition: "{{ 'twice' in params.order }}", depends_on: [ship, courier]}
