backup_tool:
  base: script_exec
  description: Runs scripts/backup.py, which prints its result as JSON.
  params:
    interpreter: "{{ python }}"
    path: backup.py
