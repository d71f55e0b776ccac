# Processes one batch per iteration until the queue is empty. A resume continues at the unfinished iteration.
#
#   markov run examples/repeat/workflow.yaml --var jobs=25
vars:
  jobs: 7
  batch_size: 3

workflows:
  - name: main
    steps:
      - name: fill
        type: shell_exec
        params:
          command: mkdir -p queue/todo queue/done && cd queue/todo && touch {{ jobs | seq }}

      - name: drain
        workflow: one_batch
        vars:
          round: "{{ repeat.index + 1 }}"
        repeat:
          until: left == 0
          max: 100
          delay: 100ms

      - name: report
        type: shell_exec
        params:
          live_output: true
          command: echo "The queue was empty after {{ drain.count }} rounds."

  - name: one_batch
    steps:
      - name: work
        type: shell_exec
        params:
          chdir: queue/todo
          command: |
            set -e
            for job in $(ls | head -n {{ batch_size }}); do
              echo "done in round {{ round }}" > "$job"
              mv "$job" ../done/
            done
            ls | wc -l

      - name: count
        type: set_fact
        vars:
          left: "{{ work.stdout }}"
