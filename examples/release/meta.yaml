# A workflow as a directory: settings, variables, rules, step types, scripts and one workflow a file.
# It reads a plan written in Markdown, checks each component, and writes the release notes.
#
#   markov run examples/release/
#   markov run examples/release/ --var plan_file=my-plan.md
entrypoint: main
forks: 2
