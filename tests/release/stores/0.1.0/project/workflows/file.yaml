dag:
  name: file
  version: "1"
  output: ["{{ invoice.scan }}", "{{ invoice.terms | length }}", "{{ rate.tone }}", "{{ charge }}", "{{ papers }}", "{{ ship }}"]
tasks:
  - {name: invoice, type: tool, tool: invoice, args: {order: "{{ params.order }}"}}
  - {name: rate, type: llm, prompt_template: "Rate {{ invoice.scan.name }}"}
  - {name: reserve, type: tool, tool: reserve, for_each: ["{{ params.order }}"], args: {order: "{{ item }}"}, depends_on: [rate]}
  - {name: charge, type: tool, tool: charge, args: {order: "{{ params.order }}"}, depends_on: [reserve]}
  - {name: papers, type: wait, condition: "{{ params.order is endingwith 'signal' }}", depends_on: [charge]}
  - {name: nap, type: sleep, duration: 3d, condition: "{{ params.order is endingwith 'timer' }}", depends_on: [charge]}
  - {name: ship, type: tool, tool: ship, args: {order: "{{ params.order }}"}, depends_on: [charge, papers, nap], join: any}
