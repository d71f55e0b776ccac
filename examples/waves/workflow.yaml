# Updates a fleet in waves. A wave stops starting hosts once more than a quarter of it has failed,
# and the next wave starts only when every host of this one is done.
#
#   markov run examples/waves/workflow.yaml --run-id fleet --var 'down=["web-6"]'
#   markov logs fleet --failed                # which hosts failed, and why
#   markov resume fleet --var 'down=[]'       # retries only web-6, then continues
vars:
  hosts: [web-1, web-2, web-3, web-4, web-5, web-6, web-7, web-8, web-9, web-10]
  wave_size: 4
  version: "1.4"
  down: [] # hosts to simulate as unreachable

workflows:
  - name: main
    steps:
      - name: waves
        for_each: hosts | batch:wave_size
        as: wave
        concurrency: 1
        workflow: one_wave

  - name: one_wave
    steps:
      - name: update
        description: Each host is a line in a local file here. Put ssh in its place.
        for_each: wave
        as: host
        for_each_key: .
        concurrency: 2
        max_failures: 25%
        timeout: 5m
        type: shell_exec
        params:
          command: |
            {% if host in down %}echo "{{ host }} is unreachable" >&2; exit 1{% endif %}
            echo "{{ host }} {{ version }}" >> fleet.log
