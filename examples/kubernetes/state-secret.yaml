# Where runs are checkpointed. Put your own database here, and keep the result out of Git.
apiVersion: v1
kind: Secret
metadata:
  name: markov-state
stringData:
  dsn: postgres://markov:CHANGE-ME@postgres:5432/markov?sslmode=require
