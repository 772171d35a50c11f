//! Letting `pg_dump` succeed for a role that may not read our tables.
//!
//! Row security hides their rows from such a role. But `pg_dump` turns `row_security` off, which makes that an error.
//! So we turn it on for a COPY of one of our tables, and the dump has them empty.

use std::ffi::CStr;

use pgrx::pg_sys::{self, NodeTag};

/// Returns what `after_copy` takes. After an error, the abort takes the setting back.
#[pgrx::pg_guard]
pub(super) unsafe extern "C-unwind" fn before_copy(statement: *mut pg_sys::Node) -> i32 {
    // SAFETY: the caller passes a parse tree, inside a transaction, and it is read as what its tag says.
    unsafe {
        let copy = statement.cast::<pg_sys::CopyStmt>();
        if (*statement).type_ != NodeTag::T_CopyStmt || (*copy).is_from || pg_sys::row_security {
            return 0;
        }
        let Some(table) = (*copy).relation.as_ref().filter(|table| !table.schemaname.is_null()) else { return 0 };
        let (schema, name) = (CStr::from_ptr(table.schemaname), CStr::from_ptr(table.relname));
        let is_ours = schema == c"cdc_internal" || (schema, name) == (c"sys", c"cdc_cleanup_job");
        if !is_ours || pg_sys::has_bypassrls_privilege(pg_sys::GetUserId()) {
            return 0;
        }
        if name == c"log_reader" {
            pgrx::warning!("this dump leaves out pg_cdc's history and subscriptions, which only a superuser may dump");
        }
        let (level, action) = (pg_sys::NewGUCNestLevel(), pg_sys::GucAction::GUC_ACTION_SAVE);
        let (context, source) = (pg_sys::GucContext::PGC_USERSET, pg_sys::GucSource::PGC_S_SESSION);
        pg_sys::set_config_option(c"row_security".as_ptr(), c"on".as_ptr(), context, source, action, true, 0, false);
        level
    }
}

#[pgrx::pg_guard]
pub(super) unsafe extern "C-unwind" fn after_copy(level: i32) {
    if level != 0 {
        // SAFETY: the level is the innermost, since the COPY has ended.
        unsafe { pg_sys::AtEOXact_GUC(true, level) };
    }
}
