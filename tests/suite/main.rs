//! End-to-end tests. Each starts its own servers, and PostgreSQL is the oracle.

mod connections;
