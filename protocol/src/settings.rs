//! The settings of every session that prints or reads a value for us.

/// Whatever a database or role sets by default, the log reader, the snapshot and apply run with these.
pub const PINNED: &[(&str, &str)] = &[
    // The text form of values.
    ("DateStyle", "ISO, MDY"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
    ("array_nulls", "on"),
    ("xmloption", "content"),
    ("quote_all_identifiers", "off"),
    // The meaning of our own statements.
    ("role", "none"),
    ("exit_on_error", "off"),
    ("plpgsql.extra_errors", "none"),
    ("search_path", "pg_catalog, pg_temp"),
    ("standard_conforming_strings", "on"),
    ("row_security", "off"),
    ("default_transaction_isolation", "read committed"),
    ("default_transaction_read_only", "off"),
    // Long work must end rather than start again for ever.
    ("statement_timeout", "0"),
    ("lock_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("idle_session_timeout", "0"),
    ("jit", "off"),
];

/// The same for those that only later releases of PostgreSQL have.
pub const PINNED_WHERE_KNOWN: &[(&str, &str)] =
    &[("transaction_timeout", "0"), ("restrict_nonsystem_relation_kind", "")];
