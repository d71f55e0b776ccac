# Builds, tests and releases a small Python package as a step graph. Unchanged steps are cached.
#
#   markov run examples/pipeline/workflow.yaml --run-id v1    # pauses for the approval
#   markov approve v1 --comment "ship it"
#   markov resume v1
#   markov run examples/pipeline/workflow.yaml --run-id v2 --var version=1.1    # lint, test and build are cached
#
# Edit pipeline/src/greeting.py during the pause, and the resume tests and builds it again, and asks for a new approval.
vars:
  version: "1.0"

workflows:
  - name: main
    steps:
      - name: checkout
        description: Creates the sample project, unless it exists.
        type: shell_exec
        params:
          command: |
            test -d pipeline/src && exit
            mkdir -p pipeline/src pipeline/tests
            echo 'def format_greeting(name): return f"Hello, {name}"' > pipeline/src/greeting.py
            echo 'import greeting; print(greeting.format_greeting("world"))' > pipeline/src/__main__.py
            echo 'import greeting; assert "Ada" in greeting.format_greeting("Ada")' > pipeline/tests/test_greeting.py

      - name: lint
        needs: [checkout]
        sources: [pipeline/src/*.py]
        type: shell_exec
        params:
          command: for file in pipeline/src/*.py; do python3 -m ast "$file" > /dev/null; done

      - name: test
        needs: [checkout]
        sources: [pipeline/src/*.py, pipeline/tests/*.py]
        type: shell_exec
        params:
          command: python3 -B pipeline/tests/test_greeting.py
          env: {PYTHONPATH: pipeline/src}

      - name: build
        needs: [checkout]
        sources: [pipeline/src/*.py]
        generates: [pipeline/greeting.pyz]
        type: shell_exec
        params:
          command: python3 -m zipapp pipeline/src -o pipeline/greeting.pyz

      - name: review # it has no `needs`, so it waits for all the steps above
        type: approval
        params:
          message: Release greeting {{ version }}?
          expires_after: 7d

      - name: release
        lock: greeting-release
        type: shell_exec
        params:
          command: |
            mkdir -p pipeline/releases
            cp pipeline/greeting.pyz "pipeline/releases/greeting-{{ version }}.pyz"
