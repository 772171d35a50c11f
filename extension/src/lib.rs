//! The library of the pg_cdc extension: what runs in background workers, and what SQL cannot say.
//!
//! A change passes through the modules in this order. The [`launcher`] starts a [`log_reader`] for
//! each enabled database, which starts a [`decoder`] and hands its batches to [`ingest`]. Those of a
//! [`remote`] publisher come from `pgcdc log-reader` instead.
//!
//! All that is `unsafe`, or differs between versions of PostgreSQL, is in [`postgres`].

#[forbid(unsafe_code)]
mod browse;
#[forbid(unsafe_code)]
mod cleanup;
#[forbid(unsafe_code)]
mod decoder;
#[forbid(unsafe_code)]
mod ingest;
#[forbid(unsafe_code)]
mod launcher;
#[forbid(unsafe_code)]
mod log_reader;
#[forbid(unsafe_code)]
mod mask;
#[forbid(unsafe_code)]
mod mentions;
#[forbid(unsafe_code)]
mod notifications;
#[forbid(unsafe_code)]
mod pending;
mod postgres;
#[forbid(unsafe_code)]
mod reader_state;
#[forbid(unsafe_code)]
mod remote;
#[forbid(unsafe_code)]
mod spool;
