dag:
  name: monitor
  description: Rate the tone of competitors' news, and raise an alert on bad news
  # To have `hames worker` run it every morning:
  # schedule: {cron: "0 8 * * *"}
  params:
    type: object
    properties:
      pages:
        type: array
        minItems: 1
        items: {type: string}
        default:
          - http://127.0.0.1:8765/alpha.html
          - http://127.0.0.1:8765/beta.html
          - http://127.0.0.1:8765/gamma.html
      to: {type: string, default: strategy@example.com}
  output:
    tones: "{{ findings }}"
    sent: "{{ route.next_steps }}"

tasks:
  - name: pages
    type: http_get
    for_each: "{{ params.pages }}"
    url: "{{ item }}"
    timeout: 30s
    on_error: continue  # one site that is down does not hide the others

  - name: texts
    type: tool
    tool: page_text
    for_each: "{{ pages }}"
    condition: "{{ item is string }}"
    args: {html: "{{ item }}"}

  - name: ratings
    type: llm
    for_each: "{{ texts }}"
    condition: "{{ item is string and item != '' }}"
    temperature: 0
    max_tokens: 20
    prompt_template: |-
      Is the tone of this company news positive, neutral or negative?

      {{ item }}
    output_schema:
      type: object
      required: [tone]
      additionalProperties: false
      properties:
        tone: {enum: [positive, neutral, negative]}

  - name: findings
    type: value
    for_each: "{{ params.pages }}"
    value:
      page: "{{ item }}"
      tone: "{{ ratings[index].tone if ratings[index] else 'unreadable' }}"

  - name: lines
    type: value
    value: |-
      {% for finding in findings -%}
      - {{ finding.page }}: {{ finding.tone }}
      {% endfor %}

  - name: route
    type: decision
    next_steps: "{{ ['alert'] if 'negative' in findings | map(attribute='tone') | list else ['digest'] }}"

  - name: alert
    type: email_send
    on_demand: true
    to: "{{ params.to }}"
    subject: "Alert: bad news about a competitor"
    body: "{{ lines }}"

  - name: digest
    type: email_send
    on_demand: true
    to: "{{ params.to }}"
    subject: Competitor digest
    body: "{{ lines }}"
