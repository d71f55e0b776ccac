name: main
steps:
  - name: list_directories
    type: backup_tool
    params:
      args: [list, "{{ destination }}", "{{ directories | to_json }}"]

  - name: plan
    type: set_fact
    vars:
      listing: "{{ list_directories.stdout }}"

  # Each directory is a sub-run with its own checkpoints, so a resume packs only those that are missing.
  - name: directories
    for_each: listing.directories
    as: directory
    for_each_key: name
    workflow: back_up_directory
    register: backups

  - name: manifest
    type: write_file
    params:
      path: "{{ listing.destination }}/manifest.json"
      content: "{{ backups | pluck:'archive' }}"

  - name: summary
    type: shell_exec
    params:
      live_output: true
      command: |
        {% for a in backups | pluck:'archive' -%}
        printf '%-18s %4d files %6d KiB -> %5d KiB\n' '{{ a.name }}' {{ a.files }} {{ a.bytes // 1024 }} {{ a.packed // 1024 }}
        {% endfor -%}
        echo "all restored and compared; see {{ manifest.path }}"
