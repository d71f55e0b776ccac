# Applies the new files in sql/ to a Postgres database, once someone approves. It needs psql.
# If a file or the smoke test fails, the files in sql/down/ roll this run's changes back, and a resume applies them again.
# Every replica may start with the same `run` line: one applies the files, and all exit with its outcome.
# A completed run does nothing more, so give each release a run id of its own.
#
#   export PGHOST=localhost PGUSER=app PGDATABASE=app MARKOV_VAR_db_password=...
#   export MARKOV_STATE_STORE=postgres://...    # if the replicas are on several hosts
#   markov run examples/migration/workflow.yaml --run-id schema-v2 --resume --wait
#   markov logs schema-v2 pending               # in another terminal: what would be applied
#   markov approve schema-v2

vars:
  smoke_query: SELECT count(email) FROM customers

step_types:
  psql:
    base: shell_exec
    params:
      chdir: "{{ markov_source_dir }}/sql"
      env: {PGPASSWORD: "{{ db_password }}"}

rules:
  - name: changes_need_approval
    when: pending.stdout | trim != ""
    action: pause

workflows:
  - name: main
    vars:
      db_password: # required, and secret because of its name
    steps:
      - name: database
        type: wait_for
        timeout: 2m
        params:
          tcp: "{{ markov_env.PGHOST | default('localhost') }}:{{ markov_env.PGPORT | default(5432) }}"

      - name: pending
        type: psql
        retry: 3
        params:
          command: |
            applied=$(psql -XwAtq -c 'CREATE TABLE IF NOT EXISTS migrations (file text PRIMARY KEY)' -c 'TABLE migrations')
            for file in *.sql; do
              echo "$applied" | grep -qxF "$file" || echo "$file"
            done

      - name: review
        type: gate
        rules: [changes_need_approval]

      - name: apply
        description: A file and its row in migrations commit together, so no file can be applied twice.
        for_each: pending.stdout_lines
        as: file
        for_each_key: .
        concurrency: 1
        type: psql
        params:
          command: psql -Xwq --single-transaction -v ON_ERROR_STOP=1 -v file="{{ file }}" -f -
          stdin: |
            SELECT NOT EXISTS (SELECT FROM migrations WHERE file = :'file') AS is_new \gset
            \if :is_new
              INSERT INTO migrations VALUES (:'file');
              \i :file
            \endif

      - name: smoke_test
        type: psql
        params:
          command: psql -Xwq -c "{{ smoke_query }}"

    rescue:
      - name: roll_back
        description: Runs once for each applied file, newest first. Like apply, it is safe to repeat after a crash.
        undoes: apply
        type: psql
        params:
          command: psql -Xwq --single-transaction -v ON_ERROR_STOP=1 -v file="{{ file }}" -f -
          stdin: |
            SELECT EXISTS (SELECT FROM migrations WHERE file = :'file') AS is_applied \gset
            \if :is_applied
              DELETE FROM migrations WHERE file = :'file';
              \i down/:file
            \endif
