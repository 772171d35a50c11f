//! What we do in users' backends before the few statements that event triggers do not see, or see too late.

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;

use pgrx::pg_sys::ProcessUtilityContext::{
    PROCESS_UTILITY_QUERY, PROCESS_UTILITY_SUBCOMMAND, PROCESS_UTILITY_TOPLEVEL,
};
use pgrx::pg_sys::{self, NodeTag, Oid};
use pgrx::{PgList, pg_guard};

use super::field::Field;
use super::{altered, ddl, dump, encoding, publication, shared, spi, version, worker};

static NEXT_UTILITY_HOOK: OnceLock<pg_sys::ProcessUtility_hook_type> = OnceLock::new();
static NEXT_ACCESS_HOOK: OnceLock<pg_sys::object_access_hook_type> = OnceLock::new();
static NEXT_EXECUTOR_HOOK: OnceLock<pg_sys::ExecutorStart_hook_type> = OnceLock::new();

/// Only while `shared_preload_libraries` is being loaded.
pub(super) fn install() {
    // SAFETY: the callbacks stay loaded for good.
    unsafe {
        NEXT_UTILITY_HOOK.get_or_init(|| pg_sys::ProcessUtility_hook);
        pg_sys::ProcessUtility_hook = Some(process_utility);
        NEXT_ACCESS_HOOK.get_or_init(|| pg_sys::object_access_hook);
        pg_sys::object_access_hook = Some(object_access);
        NEXT_EXECUTOR_HOOK.get_or_init(|| pg_sys::ExecutorStart_hook);
        pg_sys::ExecutorStart_hook = Some(executor_start);
    }
}

unsafe extern "C-unwind" {
    // The functions themselves, not pgrx's guarded wrappers.
    fn standard_ExecutorStart(query: *mut pg_sys::QueryDesc, flags: i32);
    fn standard_ProcessUtility(
        statement: *mut pg_sys::PlannedStmt,
        text: *const c_char,
        is_read_only: bool,
        context: pg_sys::ProcessUtilityContext::Type,
        parameters: pg_sys::ParamListInfo,
        environment: *mut pg_sys::QueryEnvironment,
        destination: *mut pg_sys::DestReceiver,
        completion: *mut pg_sys::QueryCompletion,
    );
}

/// Has no guard, on purpose: pgrx would catch every error of every utility statement and raise it anew,
/// without its position, its context or an SQLSTATE that pgrx does not know. An ERROR jumps over this
/// frame, which holds nothing to drop.
#[allow(clippy::too_many_arguments, reason = "the hook's signature")]
unsafe extern "C-unwind" fn process_utility(
    statement: *mut pg_sys::PlannedStmt,
    text: *const c_char,
    is_read_only: bool,
    context: pg_sys::ProcessUtilityContext::Type,
    parameters: pg_sys::ParamListInfo,
    environment: *mut pg_sys::QueryEnvironment,
    destination: *mut pg_sys::DestReceiver,
    completion: *mut pg_sys::QueryCompletion,
) {
    let next = NEXT_UTILITY_HOOK.get().copied().flatten().unwrap_or(standard_ProcessUtility);
    // SAFETY: the statement is PostgreSQL's own, and the other arguments are passed on as they came.
    unsafe {
        if context == PROCESS_UTILITY_QUERY && ddl::is_own() {
            // A subcommand fires no event trigger. A user's would run with our rights and our search_path.
            pg_sys::EventTriggerInhibitCommandCollection();
            let context = PROCESS_UTILITY_SUBCOMMAND;
            next(statement, text, is_read_only, context, parameters, environment, destination, completion);
            pg_sys::EventTriggerUndoInhibitCommandCollection();
        } else {
            before_utility(statement, text, context);
            let level = dump::before_copy((*statement).utilityStmt);
            next(statement, text, is_read_only, context, parameters, environment, destination, completion);
            dump::after_copy(level);
        }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn before_utility(
    planned: *mut pg_sys::PlannedStmt,
    text: *const c_char,
    context: pg_sys::ProcessUtilityContext::Type,
) {
    // SAFETY: the caller passes a parse tree, inside a transaction, and it is read as what its tag says.
    unsafe {
        let statement = (*planned).utilityStmt;
        if context != PROCESS_UTILITY_SUBCOMMAND {
            ddl::note_command(&*planned, text);
            if (*statement).type_ == NodeTag::T_DropStmt {
                before_types_go(&*statement.cast());
            } else if (*statement).type_ == NodeTag::T_AlterTableStmt {
                before_alter(statement.cast());
            }
        }
        if context != PROCESS_UTILITY_TOPLEVEL {
            return;
        }
        if (*statement).type_ == NodeTag::T_DropStmt {
            before_drop(&*statement.cast());
        } else if (*statement).type_ == NodeTag::T_IndexStmt {
            before_index(&*statement.cast());
        } else if (*statement).type_ == NodeTag::T_CommentStmt {
            before_comment(&*statement.cast());
        } else if let Some((name, lock)) = database_to_vacate(statement) {
            vacate(pg_sys::get_database_oid(name, true), lock);
        }
    }
}

/// Called for each object that a TRUNCATE, which fires no event trigger, or a DROP reaches. Unguarded, as above.
unsafe extern "C-unwind" fn object_access(
    access: pg_sys::ObjectAccessType::Type,
    class: Oid,
    object: Oid,
    part: i32,
    argument: *mut c_void,
) {
    // SAFETY: the arguments are passed on as they came.
    unsafe {
        if let Some(next) = NEXT_ACCESS_HOOK.get().copied().flatten() {
            next(access, class, object, part, argument);
        }
        if access == pg_sys::ObjectAccessType::OAT_TRUNCATE {
            before_truncate(object);
        } else if access == pg_sys::ObjectAccessType::OAT_DROP {
            altered::before_drop(class, object);
        }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn before_truncate(table: Oid) {
    if is_installed() {
        spi::query(c"SELECT cdc_internal.check_truncate($1)", &[Field::Bigint(table.to_u32().into())]);
    }
}

/// `pg_read_all_data` may read TOAST tables, where no row security applies. Unguarded, as above.
unsafe extern "C-unwind" fn executor_start(query: *mut pg_sys::QueryDesc, flags: i32) {
    // SAFETY: a query that is about to run has a plan, and the arguments are passed on as they came.
    unsafe {
        for entry in PgList::<pg_sys::RangeTblEntry>::from_pg((*(*query).plannedstmt).rtable).iter_ptr() {
            if (*entry).relkind as u8 == pg_sys::RELKIND_TOASTVALUE {
                before_toast_read((*entry).relid);
            }
        }
        NEXT_EXECUTOR_HOOK.get().copied().flatten().unwrap_or(standard_ExecutorStart)(query, flags);
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn before_toast_read(toast: Oid) {
    // SAFETY: queries run inside a transaction.
    if !unsafe { pg_sys::superuser() } && is_installed() {
        spi::query(c"SELECT cdc_internal.check_toast_read($1)", &[Field::Bigint(toast.to_u32().into())]);
    }
}

/// A restore or pg_upgrade makes our publication as an earlier server had it, and then gives it its comment. From 18 on
/// it would make updates fail on the tables that have a generated column and the replica identity that we gave them.
unsafe fn before_comment(comment: &pg_sys::CommentStmt) {
    // SAFETY: a publication is named by a String.
    let is_ours = comment.objtype == pg_sys::ObjectType::OBJECT_PUBLICATION
        && !comment.comment.is_null()
        && unsafe {
            CStr::from_ptr((*comment.object.cast::<pg_sys::String>()).sval) == c"pg_cdc"
                && CStr::from_ptr(comment.comment) == c"private to pg_cdc"
        };
    if is_ours && version::PUBLISHES_GENERATED_COLUMNS {
        spi::query(c"ALTER PUBLICATION pg_cdc SET (publish_generated_columns = stored)", &[]);
    }
}

fn is_installed() -> bool {
    // SAFETY: utility statements run inside a transaction.
    unsafe { pg_sys::get_extension_oid(c"pg_cdc".as_ptr(), true) != Oid::INVALID }
}

/// See `sql/4-capture/dropped_types.sql`.
unsafe fn before_types_go(drop: &pg_sys::DropStmt) {
    let cascades = drop.behavior == pg_sys::DropBehavior::DROP_CASCADE;
    let kind: &[u8] = match drop.removeType {
        pg_sys::ObjectType::OBJECT_EXTENSION => b"extension",
        pg_sys::ObjectType::OBJECT_SCHEMA if cascades => b"schema",
        _ => return,
    };
    // The extension may have yet to be updated to this library's release.
    if !is_installed()
        || spi::query(c"SELECT pg_catalog.to_regproc('cdc_internal.keep_values_as_text')", &[]).is_empty()
    {
        return;
    }
    // SAFETY: both kinds of object are named by a String.
    unsafe {
        for name in PgList::<pg_sys::String>::from_pg(drop.objects).iter_ptr() {
            let name = encoding::to_utf8(CStr::from_ptr((*name).sval).to_bytes());
            let arguments = [Field::Text(kind), Field::Text(&name), Field::Boolean(cascades)];
            spi::query(c"SELECT cdc_internal.keep_values_as_text(cdc_internal.caller(), $1, $2, $3)", &arguments);
        }
    }
}

/// PostgreSQL refuses SET UNLOGGED of a table that is in a publication, so it leaves ours first.
unsafe fn before_alter(alter: *mut pg_sys::AlterTableStmt) {
    // SAFETY: the statement's commands are AlterTableCmds. The lookup is its own, which checks the table's owner.
    unsafe {
        let commands = PgList::<pg_sys::AlterTableCmd>::from_pg((*alter).cmds);
        if commands.iter_ptr().any(|command| (*command).subtype == pg_sys::AlterTableType::AT_SetUnLogged)
            && is_installed()
        {
            publication::remove_table(pg_sys::AlterTableLookupRelation(alter, pg_sys::AccessExclusiveLock as i32));
        }
    }
}

/// Two kinds of DROP for which an event trigger comes too late.
unsafe fn before_drop(drop: &pg_sys::DropStmt) {
    // SAFETY: an extension is named by a String, and an index by a list of them.
    unsafe {
        if drop.removeType == pg_sys::ObjectType::OBJECT_EXTENSION {
            // DROP EXTENSION would take its locks in the wrong order, and deadlock with a batch that is being stored.
            let names = PgList::<pg_sys::String>::from_pg(drop.objects);
            let is_ours = names.iter_ptr().any(|name| CStr::from_ptr((*name).sval) == c"pg_cdc");
            if is_ours && pg_sys::superuser() && is_installed() {
                spi::query(c"LOCK TABLE cdc_internal.positions", &[]);
            }
        } else if drop.concurrent && is_installed() {
            // DROP INDEX CONCURRENTLY commits as it goes, so an error at its end undoes nothing.
            for name in PgList::<pg_sys::List>::from_pg(drop.objects).iter_ptr() {
                check_relation(c"SELECT cdc_internal.check_index_drop($1)", &*pg_sys::makeRangeVarFromNameList(name));
            }
        }
    }
}

/// Checks CREATE INDEX CONCURRENTLY before it starts, since an error at its end would undo nothing.
unsafe fn before_index(index: &pg_sys::IndexStmt) {
    if index.concurrent && is_installed() {
        // SAFETY: the statement names its table.
        check_relation(c"SELECT cdc_internal.check_index_build($1)", unsafe { &*index.relation });
    }
}

fn check_relation(check: &'static CStr, name: &pg_sys::RangeVar) {
    let (lock, flags) = (pg_sys::NoLock as i32, pg_sys::RVROption::RVR_MISSING_OK);
    // SAFETY: utility statements run inside a transaction.
    let relation = unsafe { pg_sys::RangeVarGetRelidExtended(name, lock, flags, None, std::ptr::null_mut()) };
    spi::query(check, &[Field::Bigint(relation.to_u32().into())]);
}

/// Takes the lock that the command is about to take, which keeps new workers out, and ends those inside.
fn vacate(database: Oid, lock: u32) {
    // SAFETY: inside a transaction, whose end releases the lock.
    unsafe {
        if let Some(state) = shared::reader_of(database)
            && !pg_sys::IsTransactionBlock()
            && version::owns_database(database)
        {
            pg_sys::LockSharedObject(pg_sys::DatabaseRelationId, database, 0, lock as i32);
            worker::stop_reader(state);
        }
    }
}

/// The database that a statement needs to have to itself, and the lock that it takes on it.
unsafe fn database_to_vacate(statement: *mut pg_sys::Node) -> Option<(*const c_char, u32)> {
    // SAFETY: each node is read as what its tag says, and the options of both commands are DefElems.
    unsafe {
        let option = |options: *mut pg_sys::List, name: &CStr| {
            let options = PgList::<pg_sys::DefElem>::from_pg(options);
            options.iter_ptr().find(|&option| CStr::from_ptr((*option).defname) == name && !(*option).arg.is_null())
        };
        let alone = |name: *mut c_char| (name.cast_const(), pg_sys::AccessExclusiveLock);
        match (*statement).type_ {
            NodeTag::T_DropdbStmt => Some(alone((*statement.cast::<pg_sys::DropdbStmt>()).dbname)),
            NodeTag::T_RenameStmt => {
                let rename = &*statement.cast::<pg_sys::RenameStmt>();
                (rename.renameType == pg_sys::ObjectType::OBJECT_DATABASE).then(|| alone(rename.subname))
            }
            NodeTag::T_AlterDatabaseStmt => {
                let alter = &*statement.cast::<pg_sys::AlterDatabaseStmt>();
                option(alter.options, c"tablespace").map(|_| alone(alter.dbname))
            }
            NodeTag::T_CreatedbStmt => option((*statement.cast::<pg_sys::CreatedbStmt>()).options, c"template")
                .map(|template| (pg_sys::defGetString(template).cast_const(), pg_sys::ShareLock)),
            _ => None,
        }
    }
}
