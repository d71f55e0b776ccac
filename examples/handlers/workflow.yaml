# `rescue` runs after a failure, and `always` after any outcome. With `undoes`, a resume repeats the undone step.
#
#   markov run examples/handlers/workflow.yaml --run-id import --var rows=many
#   markov resume import --var rows=20
vars:
  rows: "10"

workflows:
  - name: main
    steps:
      - name: make_scratch_directory
        type: shell_exec
        params:
          command: mkdir -p import/scratch

      - name: import
        type: script_exec
        retry: {attempts: 2, delay: 200ms}
        timeout: 1m
        params:
          interpreter: python3
          args: ["{{ rows }}"]
          content: |
            import os, sys

            if not sys.argv[1].isdigit():
                sys.exit(f"cannot import {sys.argv[1]} rows")
            with open("import/scratch/rows.txt", "w") as file:
                file.writelines(f"row {n}\n" for n in range(int(sys.argv[1])))
            os.replace("import/scratch/rows.txt", "import/rows.txt")

    rescue:
      - name: record
        type: write_file
        params:
          path: import/failures.log
          append: true
          content: "{{ markov_run_id }}: {{ markov_error.message }}\n"

    always:
      - name: clean_up
        undoes: make_scratch_directory
        type: shell_exec
        params:
          command: rm -rf import/scratch
