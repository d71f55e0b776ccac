name: back_up_directory
steps:
  - name: pack
    type: backup_tool
    timeout: 1h
    params:
      args: [pack, "{{ directory.path }}", "{{ directory.archive }}"]

  - name: restore
    type: backup_tool
    params:
      args: [restore, "{{ directory.archive }}"]

  - name: results
    type: set_fact
    vars:
      archive: "{{ pack.stdout }}"
      restored: "{{ restore.stdout }}"

  - name: compare
    type: assert
    that: restored.digest == archive.digest
    msg: "{{ directory.archive }} does not match {{ directory.path }}"
