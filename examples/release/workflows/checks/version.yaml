# In a subdirectory, a workflow is named by its path: checks.version
steps:
  - name: compare
    type: python
    params:
      path: compare.py
      args: ["{{ row.old_version }}", "{{ row.new_version }}"]

  - name: review
    type: gate
    facts:
      change: "{{ compare.stdout | trim }}"
    rules: [major_change]
