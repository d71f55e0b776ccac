# Backs up directories, three at a time, and verifies that each archive restores.
#
#   markov run examples/backup/
#   markov run examples/backup/ --var 'directories=["/etc/ssh", "/var/www"]' --var destination=/mnt/backups
entrypoint: main
forks: 3
