/*
 * An upgrade is one transaction: this file, the migrations, drop_routines.sql, today's routines, and finish.sql.
 *
 * Our triggers read one of these tables before they call anything else, so the locks keep users' DDL from running a
 * mixture of two releases.  Other statements do not touch them.  DDL that comes meanwhile queues behind us, so we wait
 * only briefly, and always for less than the default deadlock_timeout.
 */
SET LOCAL lock_timeout = '200ms';
LOCK TABLE cdc_internal.own_ddl, cdc_internal.sources, cdc_internal.service;

/* This row keeps our event triggers from following the upgrade's own DDL. */
INSERT INTO cdc_internal.own_ddl DEFAULT VALUES;
