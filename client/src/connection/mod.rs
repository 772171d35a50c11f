//! Connections as psql takes them.
