# Pauses before production until someone approves. No process waits meanwhile.
#
#   markov run examples/approval/workflow.yaml --run-id v2 --var environment=production
#   markov resume v2 --var approved=true
vars:
  environment: staging
  version: "2.10"
  approved: false

rules:
  - name: production_is_sensitive
    when: environment == "production"
    set_fact:
      sensitive: true

  - name: sensitive_needs_approval
    when: sensitive and approved == false
    salience: 10
    action: pause

workflows:
  - name: main
    steps:
      - name: build
        type: write_file
        params:
          path: deploy/build/version.txt
          content: "{{ version }}\n"

      - name: review
        type: gate
        rules: [production_is_sensitive, sensitive_needs_approval]

      - name: publish
        type: shell_exec
        params:
          command: cp "{{ build.path }}" "deploy/{{ environment }}.txt"
