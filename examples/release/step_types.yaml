python:
  base: script_exec
  params:
    interpreter: python3
