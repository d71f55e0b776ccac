name: main
steps:
  - name: plan
    type: load_artifact
    artifacts:
      page:
        path: "{{ plan_file | default(markov_source_dir ~ '/plan.md') }}"
        format: markdown
      table:
        path: "{{ plan_file | default(markov_source_dir ~ '/plan.md') }}"
        format: markdown_table

  - name: check
    for_each: plan.artifacts.table.rows
    as: row
    for_each_key: component
    workflow: checks.version
    register: checked

  - name: notes
    type: write_file
    params:
      path: "{{ output }}/notes.md"
      content: |
        # {{ plan.artifacts.page.frontmatter.title }}
        {% for item in checked %}
        - {{ item.row.component }} {{ item.row.new_version }} ({{ item.change }})
        {%- endfor %}
