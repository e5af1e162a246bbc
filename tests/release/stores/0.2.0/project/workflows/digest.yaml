dag:
  name: digest
  output: "{{ said }}"
  rate: {limit: 5, per: 1d}
  debounce: {period: 1h}
tasks:
  - {name: said, type: value, value: "{{ params.text }}"}
