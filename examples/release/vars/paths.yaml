plan_file: "" # if empty, plan.md in this directory
output: release
