"""The Postgres store: DSN, login, connection and SQL dialect."""
