"""The embedded Valkey and Postgres, and the processes of a server."""
