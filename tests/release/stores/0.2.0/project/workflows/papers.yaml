dag: {name: papers, output: "{{ papers }}", rate: {limit: 5, per: 1d}}
tasks: [{name: papers, type: wait}]
